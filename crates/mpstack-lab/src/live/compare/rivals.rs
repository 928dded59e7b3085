//! Plain Linux TCP transfers that compete for the links.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use socket2::SockRef;

use super::proxies::{Entrance, public_address, set_cc};
use crate::live::http::{HttpClient, HttpServer, Transfer};
use crate::live::testbed::{Namespace, Testbed, Transport};
use crate::scenario::Scenario;

const PORT: u16 = 81;

/// A web server apart from the contender's, and a way to it on each path.
pub struct RivalServer {
    web: HttpServer,
    entrance: Entrance,
}

/// A scenario's `[[rival]]` tables at work, on a host of their own.
pub struct Rivals<'a> {
    scenario: &'a Scenario,
    server: RivalServer,
    transfers: Mutex<Vec<Option<Transfer>>>,
}

impl RivalServer {
    pub fn start(bed: &Testbed, client: &Namespace, port: u16, cc: Option<&str>) -> Result<Self> {
        let address = public_address(port);
        let listener = bed.server().listen(Transport::Tcp, address)?;
        set_cc(&SockRef::from(&listener), cc)?;
        Ok(Self {
            web: HttpServer::start(listener)?,
            entrance: Entrance {
                host: client.clone(),
                address,
                transport: Transport::Tcp,
                path: None,
                cc: cc.map(str::to_owned),
            },
        })
    }

    pub fn connect(&self, path: usize) -> Result<HttpClient> {
        let entrance = Entrance {
            path: Some(path),
            ..self.entrance.clone()
        };
        Ok(HttpClient::new(entrance.connect()?))
    }
}

impl<'a> Rivals<'a> {
    /// Their host is the testbed's client after the scenario's own.
    pub fn prepare(bed: &Testbed, scenario: &'a Scenario) -> Result<Self> {
        let host = bed.client_of(scenario.clients.len() + 1);
        Ok(Self {
            scenario,
            server: RivalServer::start(bed, host, PORT, Some("cubic"))?,
            transfers: Mutex::new(scenario.rivals.iter().map(|_| None).collect()),
        })
    }

    pub fn start(&self, index: usize) -> Result<()> {
        let rival = &self.scenario.rivals[index];
        let client = self.server.connect(rival.path)?;
        let transfer = match rival.upload {
            true => Transfer::upload_to(client, &self.server.web)?,
            false => Transfer::download(client)?,
        };
        self.transfers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)[index] = Some(transfer);
        Ok(())
    }

    /// What each has delivered so far.
    pub fn bytes(&self) -> Vec<u64> {
        let transfers = self
            .transfers
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let received =
            |transfer: &Option<Transfer>| transfer.as_ref().map_or(0, Transfer::received);
        transfers.iter().map(received).collect()
    }
}
