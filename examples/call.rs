//! A call on a datagram socket, during which the phone's WiFi silently fails.
//!
//!     cargo run -p mpstack-examples --example call
//!
//! The links are in memory. On a real host, `Stack::builder().build()` takes their place.

use std::time::Duration;

use mpstack::datagram::Socket;
use mpstack::{Stack, memory::Network};
use tokio::io;
use tokio::time::{Instant, interval};

/// A real key is 32 random bytes that only the two ends know.
const KEY: [u8; 32] = [7; 32];

async fn echo(socket: Socket) -> io::Result<()> {
    let mut buffer = [0; 2000];
    loop {
        let (length, peer) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..length], peer).await?;
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> io::Result<()> {
    let (network, ms) = (Network::new(), Duration::from_millis);
    let wifi = network.link("wifi", [10, 0, 1, 2]).delay(ms(5));
    let lte = network.link("lte", [10, 0, 2, 2]).delay(ms(20));
    let phone = Stack::builder().build_in_memory(&[wifi.clone(), lte])?;
    let server = Stack::builder().build_in_memory(&[network.link("eth0", [10, 9, 0, 2])])?;

    tokio::spawn(echo(Socket::bind(&server, "10.9.0.2:5004", &KEY).await?));
    let socket = Socket::connect(&phone, "10.9.0.2:5004", &KEY).await?;

    let (mut ticks, mut slowest) = (interval(ms(50)), Duration::ZERO);
    for number in 0..100 {
        ticks.tick().await;
        if number == 50 {
            wifi.cut();
        }
        let (sent_at, mut answer) = (Instant::now(), [0; 160]);
        socket.send(&[number; 160]).await?;
        socket.recv(&mut answer).await?;
        assert_eq!(answer, [number; 160]);
        slowest = slowest.max(sent_at.elapsed());
    }
    println!("all 100 came back, the slowest after {slowest:?}");
    assert!(slowest < ms(50));
    Ok(())
}
