//! Accepting, from any kind of listener.

use std::{io, time::Duration};

use crate::log::warn_throttled;

/// Waits out errors, which come from one connection or from a passing shortage.
pub async fn retry_accept<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn_throttled!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}
