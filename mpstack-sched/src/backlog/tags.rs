//! Path tags as runs over the ranks of the unsent bytes.

use crate::{MAX_PATHS, PathId};

/// Consecutive unsent bytes with one tag, or a gap without any.
#[derive(Clone, Copy, Debug)]
struct Run {
    path: Option<PathId>,
    len: u64,
}

/// Where a run lies.
pub(super) struct Found {
    pub index: usize,
    pub rank: u64,
    pub len: u64,
}

#[derive(Debug, Default)]
pub(super) struct Tags {
    /// From rank 0 on. None is empty, and whatever lies past the last is untagged.
    runs: Vec<Run>,
    /// The length of all runs, gaps included.
    span: u64,
    per_path: [u64; MAX_PATHS],
    total: u64,
}

impl Tags {
    #[inline]
    pub fn of(&self, path: PathId) -> u64 {
        self.per_path[path.index()]
    }

    #[inline]
    pub fn total(&self) -> u64 {
        self.total
    }

    #[inline]
    pub fn span(&self) -> u64 {
        self.span
    }

    #[inline]
    pub fn runs(&self) -> usize {
        self.runs.len()
    }

    #[inline]
    pub fn clear(&mut self) {
        self.runs.clear();
        self.per_path = [0; MAX_PATHS];
        (self.span, self.total) = (0, 0);
    }

    pub fn clear_path(&mut self, path: PathId) {
        for run in self.runs.iter_mut().filter(|run| run.path == Some(path)) {
            run.path = None;
        }
        self.total -= std::mem::take(&mut self.per_path[path.index()]);
    }

    /// Tags up to `bytes` untagged bytes whose ranks lie in `skip..unsent`.
    #[inline]
    pub fn write(&mut self, path: PathId, skip: u64, bytes: u64, unsent: u64) -> u64 {
        let has_gaps = self.total < self.span && skip < self.span;
        let mut written = if has_gaps {
            self.fill_gaps(path, skip, bytes)
        } else {
            0
        };

        let start = skip.max(self.span);
        let len = (bytes - written).min(unsent.saturating_sub(start));
        if len > 0 {
            if start > self.span {
                self.runs.push(Run {
                    path: None,
                    len: start - self.span,
                });
            }
            match self.runs.last_mut() {
                Some(last) if last.path == Some(path) => last.len += len,
                _ => self.runs.push(Run {
                    path: Some(path),
                    len,
                }),
            }
            self.span = start + len;
            written += len;
        }
        self.per_path[path.index()] += written;
        self.total += written;
        written
    }

    fn fill_gaps(&mut self, path: PathId, skip: u64, bytes: u64) -> u64 {
        let (mut index, mut rank, mut left) = (0, 0, bytes);
        while left > 0 && index < self.runs.len() {
            let run = self.runs[index];
            if run.path.is_none() && rank + run.len > skip {
                // The part before `skip` stays a gap; the next turn of the loop sees the rest.
                let (tag, len) = if rank < skip {
                    (None, skip - rank)
                } else {
                    (Some(path), left.min(run.len))
                };
                self.runs[index] = Run { path: tag, len };
                if len < run.len {
                    self.runs.insert(
                        index + 1,
                        Run {
                            path: None,
                            len: run.len - len,
                        },
                    );
                }
                if tag.is_some() {
                    left -= len;
                }
            }
            rank += self.runs[index].len;
            index += 1;
        }
        self.runs.dedup_by(|next, run| {
            let same = next.path == run.path;
            if same {
                run.len += next.len;
            }
            same
        });
        bytes - left
    }

    #[inline]
    pub fn first_run(&self, path: PathId) -> Option<Found> {
        if self.of(path) == 0 {
            return None;
        }
        let mut rank = 0;
        for (index, run) in self.runs.iter().enumerate() {
            if run.path == Some(path) {
                return Some(Found {
                    index,
                    rank,
                    len: run.len,
                });
            }
            rank += run.len;
        }
        None
    }

    /// Notes that `bytes` of a run have been sent, so that every later rank moves down.
    #[inline]
    pub fn shorten(&mut self, index: usize, bytes: u64) {
        let run = &mut self.runs[index];
        run.len -= bytes;
        self.span -= bytes;
        if let Some(path) = run.path {
            self.per_path[path.index()] -= bytes;
            self.total -= bytes;
        }
        if run.len > 0 {
            return;
        }
        match (index.checked_sub(1), self.runs.get(index + 1).copied()) {
            (Some(before), Some(after)) if self.runs[before].path == after.path => {
                self.runs[before].len += after.len;
                self.runs.drain(index..index + 2);
            }
            (_, None) => self.runs.truncate(index),
            _ => drop(self.runs.remove(index)),
        }
    }

    /// Notes that the first `bytes` ranks have been sent.
    pub fn drop_front(&mut self, mut bytes: u64) {
        while bytes > 0
            && let Some(first) = self.runs.first()
        {
            let len = bytes.min(first.len);
            self.shorten(0, len);
            bytes -= len;
        }
    }
}
