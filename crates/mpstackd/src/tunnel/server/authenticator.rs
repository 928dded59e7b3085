//! Turns an accepted stream into an account's channel.

use std::{io, sync::Arc};

use mpstack::Stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{account::Account, accounts::Accounts, lobby::Lobby};
use crate::tunnel::{
    Channel, HANDSHAKE_TIMEOUT,
    handshake::{Hello, Version},
    key::KeyId,
    message::Command,
};

pub struct Authenticator {
    accounts: Arc<Accounts>,
    lobby: Lobby,
}

pub struct Authenticated {
    pub account: Arc<Account>,
    pub channel: Channel,
    pub first: Command,
}

impl Authenticator {
    pub fn new(accounts: Arc<Accounts>) -> Self {
        let lobby = Lobby::default();
        Self { accounts, lobby }
    }

    /// The client is proven by its first record, which a replayed hello cannot produce. Whoever
    /// fails is reset, since an orderly close would let it keep our state alive.
    pub async fn authenticate(&self, stream: Stream, arrival: u64) -> io::Result<Authenticated> {
        let control = stream.control().clone();
        // These outlive the attempt, as a stream that is dropped can no longer be reset.
        let (mut stream, mut channel) = (Some(stream), None);
        let outcome = tokio::select! {
            outcome = self.handshake(&mut stream, &mut channel) => outcome,
            waited = timeout(HANDSHAKE_TIMEOUT, self.lobby.evicted(arrival)) => {
                Err(io::Error::other(match waited {
                    Ok(()) => "too many handshakes are under way",
                    Err(_) => "it did not finish the handshake in time",
                }))
            }
        };
        let (account, first) = outcome.inspect_err(|_| control.abort())?;
        let channel = channel.ok_or(io::ErrorKind::NotConnected)?;
        Ok(Authenticated {
            account,
            channel,
            first,
        })
    }

    async fn handshake(
        &self,
        unproven: &mut Option<Stream>,
        channel: &mut Option<Channel>,
    ) -> io::Result<(Arc<Account>, Command)> {
        let stream = unproven.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let (mut hello, mut id) = ([0; size_of::<Hello>()], KeyId::default());
        stream.read_exact(&mut hello).await?;
        let (version, accepted) = if hello[0] == Version::Named as u8 {
            stream.read_exact(&mut id).await?;
            (Version::Named, self.accounts.accept_named(&hello, id))
        } else {
            let from = stream.peer_addr().ip();
            (
                Version::Unnamed,
                self.accounts.accept_unnamed(&hello, from).await,
            )
        };
        let (account, records, welcome) = accepted.map_err(io::Error::other)?;
        stream.write_all(&welcome).await?;
        let stream = unproven.take().ok_or(io::ErrorKind::NotConnected)?;
        let channel = channel.insert(Channel::new(stream, records, version));
        let first = channel.next_message().await?;
        // Enrol before checking the key: a later revocation then resets this channel too.
        channel.enrol(&account.roster);
        account
            .guard()
            .ok_or(io::Error::other("its key is revoked"))?;
        Ok((account, first))
    }
}
