//! An echo server and its client, over real sockets and without privilege.
//!
//!     cargo run -p mpstack-examples --example echo
//!
//! Both ends are on this host, so there is one path. Between two hosts the same code uses every
//! uplink of the client. Without `.carrier(..)` it speaks standard MPTCP, and needs root.

use std::time::Duration;

use mpstack::{Carrier, Listener, Stack};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};

async fn serve(listener: Listener) -> io::Result<()> {
    loop {
        let (stream, peer) = listener.accept().await?;
        println!("accepted a connection from {peer}");
        let (mut reader, mut writer) = stream.into_split();
        tokio::spawn(async move {
            if io::copy(&mut reader, &mut writer).await.is_err() {
                // Dropping the writer would tell the client that all went well.
                writer.control().abort();
            }
        });
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let server = Stack::builder()
        .carrier(Carrier::Udp)
        .accept_only(true)
        .build()
        .await?;
    let listener = server.listen("127.0.0.1:0").await?;
    let address = listener.local_addr();
    tokio::spawn(serve(listener));

    let client = Stack::builder().carrier(Carrier::Udp).build().await?;
    let mut stream = client.connect(address).await?;
    stream.write_all(b"hello over Multipath TCP").await?;
    stream.shutdown().await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    println!("echoed: {answer}");
    assert_eq!(answer, "hello over Multipath TCP");

    client.shutdown(Duration::from_secs(1)).await
}
