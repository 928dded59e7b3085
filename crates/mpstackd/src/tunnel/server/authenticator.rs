//! Turns an accepted stream into an account's channel.

use std::{io, sync::Arc, time::Duration};

use mpstack::Stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{account::Account, accounts::Accounts};
use crate::{
    fair::{Owner, Quota},
    tunnel::{
        Channel, HANDSHAKE_TIMEOUT,
        handshake::{self, Error, Hello, Welcome},
        message::ClientId,
        records::Records,
    },
};

/// Room for the dials of a hundred clients that return together, or of sixteen busy ones.
pub const MAX_PENDING: usize = 4096;
/// Time for a refusal to arrive, which the reset that follows it would overtake.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

pub struct Authenticator {
    accounts: Arc<Accounts>,
    pending: Quota,
}

pub struct Authenticated {
    pub account: Arc<Account>,
    pub client: ClientId,
    pub channel: Channel,
}

impl Authenticator {
    pub fn new(accounts: Arc<Accounts>) -> Self {
        let pending = Quota::new(MAX_PENDING);
        Self { accounts, pending }
    }

    /// The client is proven by its first record, which a replayed hello cannot produce. Whoever
    /// fails is reset, since an orderly close would let it keep our state alive.
    pub async fn authenticate(&self, stream: Stream) -> io::Result<Authenticated> {
        let control = stream.control().clone();
        let place = self
            .pending
            .displace(Owner::stranger(stream.peer_addr().ip()));
        // These outlive the attempt, as a stream that is dropped can no longer be reset.
        let (mut stream, mut channel) = (Some(stream), None);
        let handshake = timeout(HANDSHAKE_TIMEOUT, self.handshake(&mut stream, &mut channel));
        let outcome = match place.hold(handshake).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(io::Error::other("it did not finish the handshake in time")),
            Err(_) => Err(io::Error::other("too many handshakes are under way")),
        };
        let (account, client) = outcome.inspect_err(|_| control.abort())?;
        let channel = channel.ok_or(io::ErrorKind::NotConnected)?;
        Ok(Authenticated {
            account,
            client,
            channel,
        })
    }

    async fn handshake(
        &self,
        unproven: &mut Option<Stream>,
        channel: &mut Option<Channel>,
    ) -> io::Result<(Arc<Account>, ClientId)> {
        let stream = unproven.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let (account, records, welcome) = match self.read_hello(stream).await? {
            Ok(accepted) => accepted,
            Err(error) => {
                if error != Error::Foreign {
                    timeout(REFUSAL_TIME, refuse(stream)).await.ok();
                }
                return Err(io::Error::other(error));
            }
        };
        stream
            .write_all(&[&handshake::ACCEPTED[..], &welcome].concat())
            .await?;
        let stream = unproven.take().ok_or(io::ErrorKind::NotConnected)?;
        let channel = channel.insert(Channel::new(stream, records));
        let client = channel.client_id().await?;
        // Enrol before checking the key: a later revocation then resets this channel too.
        channel.enrol(&account.registry);
        account
            .guard()
            .ok_or(io::Error::other("its key is revoked"))?;
        Ok((account, client))
    }

    async fn read_hello(
        &self,
        stream: &mut Stream,
    ) -> io::Result<Result<(Arc<Account>, Records, Welcome), Error>> {
        let mut hello = [0; size_of::<Hello>()];
        // Another version's hello may be shorter.
        stream.read_exact(&mut hello[..1]).await?;
        if let Err(error) = handshake::check_version(hello[0]) {
            return Ok(Err(error));
        }
        stream.read_exact(&mut hello[1..]).await?;
        let account = self.accounts.find(handshake::key_id(&hello));
        Ok(account.ok_or(Error::Key).and_then(|account| {
            let (records, welcome) = handshake::respond(&account.key, &hello)?;
            Ok((account, records, welcome))
        }))
    }
}

/// Tells the peer our version, and waits for it to close.
async fn refuse(stream: &mut Stream) -> io::Result<()> {
    stream.write_all(&handshake::REFUSED).await?;
    while stream.read(&mut [0; 64]).await? > 0 {}
    Ok(())
}
