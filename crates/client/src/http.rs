//! A device on the HTTP bridge. Like firmware, it writes its requests by hand on one connection.

use std::io;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader};

use crate::{Connector, Stream, encode_path};

const MAX_REPLY_BYTES: usize = 1 << 20;

pub struct HttpDevice {
    stream: BufReader<Stream>,
    /// The device's whole name.
    pub name: String,
    pub jwt: String,
}

#[derive(Debug)]
pub struct HttpReply {
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    pub body: Vec<u8>,
}

impl HttpDevice {
    pub async fn connect(connector: &Connector, name: &str, jwt: &str) -> io::Result<Self> {
        Ok(Self {
            stream: BufReader::with_capacity(1024, connector.connect().await?),
            name: name.to_owned(),
            jwt: jwt.to_owned(),
        })
    }

    pub fn event_body(payload: &[u8]) -> String {
        format!(r#"{{"binaryData":"{}"}}"#, STANDARD.encode(payload))
    }

    pub async fn publish(&mut self, payload: &[u8]) -> io::Result<HttpReply> {
        self.call("POST", ":publishEvent", "", Self::event_body(payload).as_bytes()).await
    }

    pub async fn set_state(&mut self, payload: &[u8]) -> io::Result<HttpReply> {
        self.call("POST", ":setState", "", format!(r#"{{"state":{}}}"#, Self::event_body(payload)).as_bytes())
            .await
    }

    /// `suffix` follows the device's name in the path. Each of `headers` ends in CRLF.
    pub async fn call(
        &mut self,
        method: &str,
        suffix: &str,
        headers: &str,
        body: &[u8],
    ) -> io::Result<HttpReply> {
        self.exchange(&self.request(method, suffix, headers, body)).await
    }

    pub fn request(&self, method: &str, suffix: &str, headers: &str, body: &[u8]) -> Vec<u8> {
        let (name, jwt, length) = (encode_path(&self.name), &self.jwt, body.len());
        let head = format!(
            "{method} /v1/{name}{suffix} HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer {jwt}\r\n\
             content-type: application/json\r\ncontent-length: {length}\r\n{headers}\r\n"
        );
        [head.as_bytes(), body].concat()
    }

    /// Sends any bytes, and reads one reply.
    pub async fn exchange(&mut self, request: &[u8]) -> io::Result<HttpReply> {
        self.stream.write_all(request).await?;
        self.stream.flush().await?;
        let mut reply = HttpReply { status: 0, head: String::new(), body: Vec::new() };
        while !reply.head.ends_with("\r\n\r\n") {
            if self.stream.read_line(&mut reply.head).await? == 0 || reply.head.len() > MAX_REPLY_BYTES {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        reply.status =
            reply.head.get(9..12).and_then(|status| status.parse().ok()).ok_or(io::ErrorKind::InvalidData)?;
        let length = reply.header("content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
        reply.body.resize(MAX_REPLY_BYTES.min(length), 0);
        self.stream.read_exact(&mut reply.body).await?;
        Ok(reply)
    }
}

impl HttpReply {
    pub fn header(&self, name: &str) -> Option<&str> {
        let fields = self.head.lines().filter_map(|line| line.split_once(':'));
        fields.into_iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}
