//! Sharing an endpoint's memory limit among the buffers of its connections.
//!
//! A window that was offered cannot be taken back (RFC 8684 3.3.4), so it counts from the moment it is
//! offered. Each buffer may have a part of what is still free, and a smaller part the more its group
//! holds: dynamic thresholds (Choudhury and Hahne, ToN 1998). Shortage so withholds memory from those
//! who have most, and always leaves some for a newcomer.

use std::collections::HashMap;

use foldhash::fast::FixedState;

use crate::Group;

/// What every connection may buffer each way, outside the limit.
pub(crate) const GUARANTEED_BUFFER: u64 = 32 << 10;
/// A group may borrow while more is free than its holdings divided by this: up to three quarters.
const GROUP_DIVISOR: u64 = 3;
/// A buffer gets one part in this many of the free memory if its flow's pace needs it, and
/// otherwise one in [`SPARE_DIVISOR`].
const NEED_DIVISOR: u64 = 2;
const SPARE_DIVISOR: u64 = 16;
/// An idle connection keeps its window for ever, so a window's spare part also falls with their
/// number. A fixed part would let two hundred of them take all there is.
const SPARE_DIVISOR_PER_WINDOW: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Send,
    Receive,
}

impl Buffer {
    /// A need has a reserve for growth and loss recovery. This part of it is still more than one
    /// round trip's data.
    fn reserve_factor(self) -> u64 {
        match self {
            Self::Send => 2,
            Self::Receive => 3,
        }
    }
}

/// How large a buffer would like to be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    /// To keep up its flow's present pace.
    pub needed: u64,
    /// If memory were no object.
    pub wanted: u64,
}

/// What one connection has beyond its guaranteed buffers.
#[derive(Debug, Default)]
pub(crate) struct Loan {
    group: Option<Group>,
    bytes: [u64; 2],
}

impl Loan {
    /// All connections without a group share one account.
    fn account(&self) -> usize {
        self.group.as_ref().map_or(0, Group::id)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    lent: u64,
    /// Its connections that have borrowed for each kind of buffer.
    borrowers: [u64; 2],
}

#[derive(Debug)]
pub(crate) struct Memory {
    limit: u64,
    lent: u64,
    accounts: HashMap<usize, Account, FixedState>,
    /// The payload that all connections buffer.
    pub buffered: u64,
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        Self {
            limit: limit as u64,
            lent: 0,
            accounts: HashMap::default(),
            buffered: 0,
        }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit as u64;
    }

    /// Whether even memory that was lent should be given back where that is possible.
    pub fn is_short(&self) -> bool {
        self.lent > self.limit - self.limit / 4
    }

    fn account(&self, loan: &Loan) -> Account {
        self.accounts
            .get(&loan.account())
            .copied()
            .unwrap_or_default()
    }

    /// The connections of the group that have much to send, this one included.
    pub fn senders(&self, loan: &Loan) -> u64 {
        self.borrowers(loan, Buffer::Send)
    }

    fn borrowers(&self, loan: &Loan, buffer: Buffer) -> u64 {
        self.account(loan).borrowers[buffer as usize] + u64::from(loan.bytes[buffer as usize] == 0)
    }

    /// How large the buffer may be now.
    pub fn allow(&self, loan: &Loan, buffer: Buffer, claim: Claim) -> u64 {
        let own = loan.bytes[buffer as usize];
        let group = self.account(loan).lent - own;
        let group_limit = loan.group.as_ref().and_then(Group::memory_limit);
        let free = (self.limit.saturating_sub(self.lent - own))
            .min(group_limit.map_or(u64::MAX, |limit| limit.saturating_sub(group)));
        let for_need = free.saturating_sub(group / GROUP_DIVISOR) / NEED_DIVISOR;
        // A connection without a group may yet join any, and bring its window along.
        let rivals = match loan.group {
            Some(_) => group,
            None => self.lent - own,
        };
        let divisor = match buffer {
            Buffer::Send => SPARE_DIVISOR,
            Buffer::Receive => {
                SPARE_DIVISOR.max(SPARE_DIVISOR_PER_WINDOW * self.borrowers(loan, buffer))
            }
        };
        let spare = free.saturating_sub(2 * rivals) / divisor;
        // A reader that pauses leaves its buffers full, so the reserve in a need goes first.
        let with_reserve = free.saturating_sub(rivals) / (1 + self.borrowers(loan, buffer));
        let needed = (claim.needed / buffer.reserve_factor())
            .max(GUARANTEED_BUFFER + with_reserve)
            .min(claim.needed)
            .min(GUARANTEED_BUFFER + for_need);
        claim.wanted.min(needed.max(GUARANTEED_BUFFER + spare))
    }

    /// Records that the buffer holds, or has promised to take, `size` bytes.
    pub fn record(&mut self, loan: &mut Loan, buffer: Buffer, size: u64) {
        let after = size.saturating_sub(GUARANTEED_BUFFER);
        let before = std::mem::replace(&mut loan.bytes[buffer as usize], after);
        if before == after {
            return;
        }
        self.lent = self.lent + after - before;
        let account = self.accounts.entry(loan.account()).or_default();
        account.lent = account.lent + after - before;
        let borrowers = &mut account.borrowers[buffer as usize];
        *borrowers = *borrowers + u64::from(after > 0) - u64::from(before > 0);
        if account.lent == 0 {
            self.accounts.remove(&loan.account());
        }
    }

    pub fn repay(&mut self, loan: &mut Loan) {
        self.record(loan, Buffer::Send, 0);
        self.record(loan, Buffer::Receive, 0);
    }

    /// Puts the loan on the account of `group`.
    pub fn transfer(&mut self, loan: &mut Loan, group: &Group) {
        let [send, receive] = loan.bytes;
        self.repay(loan);
        loan.group = Some(group.clone());
        self.record(loan, Buffer::Send, GUARANTEED_BUFFER + send);
        self.record(loan, Buffer::Receive, GUARANTEED_BUFFER + receive);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 32 << 20;

    /// A new connection of `group` takes all that it is allowed of a 2 MiB window.
    fn borrow(memory: &mut Memory, group: &Group, needed: u64) -> (Loan, u64) {
        let mut loan = Loan::default();
        memory.transfer(&mut loan, group);
        let wanted = 2 << 20;
        let size = memory.allow(&loan, Buffer::Receive, Claim { needed, wanted });
        memory.record(&mut loan, Buffer::Receive, size);
        (loan, size)
    }

    #[test]
    fn idle_connections_leave_room_for_a_newcomers_object() {
        let (mut memory, group) = (Memory::new(1 << 30), Group::new());
        let mut idle: Vec<_> = (0..10_000)
            .map(|_| borrow(&mut memory, &group, 0))
            .collect();
        assert!(idle[300].1 > 150_000, "{}", idle[300].1);

        let (sender, _) = idle.pop().unwrap();
        let (needed, wanted) = (0, 1 << 20);
        let buffer = memory.allow(&sender, Buffer::Send, Claim { needed, wanted });
        assert_eq!(buffer, wanted);
    }

    #[test]
    fn windows_offered_before_their_group_is_known_keep_to_its_part() {
        let (mut memory, group) = (Memory::new(LIMIT as usize), Group::new());
        for _ in 0..1000 {
            let (mut loan, needed, wanted) = (Loan::default(), 0, 2 << 20);
            let size = memory.allow(&loan, Buffer::Receive, Claim { needed, wanted });
            memory.record(&mut loan, Buffer::Receive, size);
            memory.transfer(&mut loan, &group);
        }
        assert!(memory.lent <= LIMIT / 3, "{}", memory.lent);
    }

    #[test]
    fn a_group_that_takes_all_it_can_leaves_another_a_quarter() {
        let (mut memory, hog, other) = (Memory::new(LIMIT as usize), Group::new(), Group::new());
        let mut loans: Vec<_> = (0..1000)
            .map(|_| borrow(&mut memory, &hog, u64::MAX))
            .collect();
        assert_eq!(loans[999].1, GUARANTEED_BUFFER);
        assert!(memory.lent <= LIMIT / 4 * 3 + LIMIT / 64, "{}", memory.lent);
        assert_eq!(borrow(&mut memory, &other, u64::MAX).1, 2 << 20);

        loans.iter_mut().for_each(|(loan, _)| memory.repay(loan));
        assert_eq!(memory.lent, (2 << 20) - GUARANTEED_BUFFER);
        assert_eq!(memory.accounts.len(), 1);
    }

    #[test]
    fn a_group_keeps_to_its_own_limit() {
        let (mut memory, group) = (Memory::new(LIMIT as usize), Group::new());
        group.limit_memory(Some(1 << 20));
        for _ in 0..100 {
            borrow(&mut memory, &group, u64::MAX);
        }
        assert!(
            (1 << 19..=1 << 20).contains(&memory.lent),
            "{}",
            memory.lent
        );
    }

    #[test]
    fn idle_windows_leave_room_for_a_busy_flow_of_the_same_group() {
        let (mut memory, group) = (Memory::new(LIMIT as usize), Group::new());
        for _ in 0..1000 {
            borrow(&mut memory, &group, 0);
        }
        assert_eq!(borrow(&mut memory, &group, u64::MAX).1, 2 << 20);
    }
}
