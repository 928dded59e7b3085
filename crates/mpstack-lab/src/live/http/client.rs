//! The client of [`HttpServer`](super::HttpServer).

use std::io::{self, BufReader};
use std::net::TcpStream;

use super::{READ_BUFFER, content_length, read_body, read_head, write_message};

/// One persistent HTTP/1.1 connection, which checks every byte that it downloads.
#[derive(Debug)]
pub struct HttpClient(BufReader<TcpStream>);

impl HttpClient {
    /// Speaks HTTP on a connected stream.
    pub fn new(stream: TcpStream) -> Self {
        Self(BufReader::with_capacity(READ_BUFFER, stream))
    }

    /// The connection.
    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    /// The connection, without the read buffer.
    pub fn into_stream(self) -> TcpStream {
        self.0.into_inner()
    }

    /// Downloads `size` bytes.
    pub fn get(&mut self, size: u64) -> io::Result<()> {
        self.get_while(size, |_| true)
    }

    /// Downloads `size` bytes and tells `go_on` the count so far after each read. If that returns
    /// false the download is abandoned, and the connection is of no further use.
    pub fn get_while(&mut self, size: u64, go_on: impl FnMut(u64) -> bool) -> io::Result<()> {
        self.request(size)?;
        self.receive(size, go_on)
    }

    /// The first half of [`Self::get_while`]: asks for `size` bytes.
    pub fn request(&mut self, size: u64) -> io::Result<()> {
        let head = format!("GET /bytes/{size} HTTP/1.1\r\nHost: lab\r\n\r\n");
        write_message(self.stream(), &head, 0)
    }

    /// The second half of [`Self::get_while`]: reads the answer.
    pub fn receive(&mut self, size: u64, go_on: impl FnMut(u64) -> bool) -> io::Result<()> {
        let head = read_head(&mut self.0)?;
        if head.is_empty() {
            let message = "the connection closed without a response";
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut headers);
        response.parse(&head).map_err(io::Error::other)?;
        if response.code != Some(200) || content_length(response.headers) != Some(size) {
            let message = format!("unexpected response: {}", head.escape_ascii());
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        read_body(&mut self.0, size, go_on)
    }

    /// Uploads `size` bytes and waits until the server has found them intact.
    pub fn post(&mut self, size: u64) -> io::Result<()> {
        self.post_to("/sink", size)
    }

    pub(super) fn post_to(&mut self, path: &str, size: u64) -> io::Result<()> {
        let head = format!("POST {path} HTTP/1.1\r\nHost: lab\r\nContent-Length: {size}\r\n\r\n");
        write_message(self.stream(), &head, size)?;
        self.receive(0, |_| true)
    }
}
