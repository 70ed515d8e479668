//! As much HTTP as the page needs: one small request to a connection, read within limits of size and time.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

const MAX_HEAD_BYTES: usize = 256 << 10;
const MAX_HEADERS: usize = 100;
const MAX_BODY_BYTES: usize = 1 << 20;
const TIME_TO_ASK: Duration = Duration::from_secs(10);
const TIME_TO_TAKE: Duration = Duration::from_secs(60);
const TIME_TO_LEAVE: Duration = Duration::from_secs(1);

pub struct Request {
    pub method: String,
    pub path: String,
    pub query: String,
    /// There should be just one.
    pub hosts: Vec<String>,
    pub body: Vec<u8>,
}

pub struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Body,
}

enum Body {
    Bytes(Vec<u8>),
    File(File),
}

impl Response {
    pub fn new(content_type: &str, bytes: Vec<u8>) -> Self {
        Self {
            status: 200,
            headers: vec![("Content-Type", content_type.into())],
            body: Body::Bytes(bytes),
        }
    }

    pub fn json(bytes: Vec<u8>) -> Self {
        Self::new("application/json", bytes)
    }

    pub fn refusal(status: u16, message: impl ToString) -> Self {
        Self {
            status,
            ..Self::new(
                "text/plain; charset=utf-8",
                message.to_string().into_bytes(),
            )
        }
    }

    pub fn redirect(location: String) -> Self {
        Self {
            status: 303,
            headers: vec![("Location", location)],
            body: Body::Bytes(Vec::new()),
        }
    }

    pub fn download(name: &str, file: File) -> Self {
        let disposition = (
            "Content-Disposition",
            format!("attachment; filename=\"{name}\""),
        );
        let headers = vec![
            ("Content-Type", "application/octet-stream".into()),
            disposition,
        ];
        Self {
            status: 200,
            headers,
            body: Body::File(file),
        }
    }
}

/// Our own faults.
impl From<io::Error> for Response {
    fn from(error: io::Error) -> Self {
        Self::refusal(
            500,
            format!("cannot read the index: {error}\n  fix: start the viewer again with --reindex"),
        )
    }
}

/// Appends what comes next. Returns false if nothing does in time.
fn read_more(mut stream: &TcpStream, bytes: &mut Vec<u8>, deadline: Instant) -> bool {
    let mut chunk = [0; 1 << 14];
    let read = stream
        .set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))
        .and_then(|()| stream.read(&mut chunk));
    read.is_ok_and(|count| {
        bytes.extend(&chunk[..count]);
        count > 0
    })
}

pub fn read(stream: &TcpStream) -> Result<Request, Response> {
    let (mut bytes, deadline) = (Vec::new(), Instant::now() + TIME_TO_ASK);
    let more = |bytes: &mut _| {
        read_more(stream, bytes, deadline)
            .then_some(())
            .ok_or_else(|| Response::refusal(408, "the request is cut short"))
    };
    let (mut request, head_len, body_len) = loop {
        more(&mut bytes)?;
        match parse_head(&bytes)? {
            Some(parsed) => break parsed,
            None if bytes.len() > MAX_HEAD_BYTES => {
                return Err(Response::refusal(431, "the request's head is too long"));
            }
            None => {}
        }
    };
    while bytes.len() < head_len + body_len {
        more(&mut bytes)?;
    }
    request.body = bytes[head_len..][..body_len].into();
    Ok(request)
}

/// With the lengths of its head and its body. `None` if the head is not all there.
fn parse_head(bytes: &[u8]) -> Result<Option<(Request, usize, usize)>, Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(head_len) = head
        .parse(bytes)
        .map_err(|error| Response::refusal(400, error))?
    else {
        return Ok(None);
    };
    let values = |name: &str| -> Vec<String> {
        let named = head
            .headers
            .iter()
            .filter(|header| header.name.eq_ignore_ascii_case(name));
        named
            .map(|header| String::from_utf8_lossy(header.value).into())
            .collect()
    };
    let body_len = match &values("content-length")[..] {
        _ if !values("transfer-encoding").is_empty() => None,
        [] => Some(0),
        [len] => len.parse().ok(),
        _ => None,
    };
    let body_len =
        body_len.ok_or_else(|| Response::refusal(411, "the request needs one Content-Length"))?;
    if body_len > MAX_BODY_BYTES {
        return Err(Response::refusal(413, "the request is over 1 MiB"));
    }
    let target = head.path.unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let method = head.method.unwrap_or_default().into();
    Ok(Some((
        Request {
            method,
            path: path.into(),
            query: query.into(),
            hosts: values("host"),
            body: Vec::new(),
        },
        head_len,
        body_len,
    )))
}

pub fn write(
    stream: &TcpStream,
    Response {
        status,
        headers,
        body,
    }: Response,
) -> io::Result<()> {
    stream.set_write_timeout(Some(TIME_TO_TAKE))?;
    stream.set_nodelay(true)?;
    let (len, mut body): (_, Box<dyn Read>) = match body {
        Body::Bytes(bytes) => (bytes.len() as u64, Box::new(io::Cursor::new(bytes))),
        Body::File(file) => (file.metadata()?.len(), Box::new(file)),
    };
    let always = [
        ("Cache-Control", "no-store"),
        ("Connection", "close"),
        ("Cross-Origin-Resource-Policy", "same-origin"),
        ("Referrer-Policy", "no-referrer"),
        ("X-Content-Type-Options", "nosniff"),
        ("X-Frame-Options", "DENY"),
    ];
    let mut out = BufWriter::with_capacity(1 << 16, stream);
    write!(
        out,
        "HTTP/1.1 {status} {}\r\nContent-Length: {len}\r\n",
        if status < 400 { "OK" } else { "Refused" }
    )?;
    for (name, value) in headers
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .chain(always)
    {
        write!(out, "{name}: {value}\r\n")?;
    }
    out.write_all(b"\r\n")?;
    io::copy(&mut body, &mut out)?;
    out.flush()?;
    // To close with part of the request unread would reset the connection, and lose the refusal.
    stream.shutdown(Shutdown::Write)?;
    let deadline = Instant::now() + TIME_TO_LEAVE;
    while read_more(stream, &mut Vec::new(), deadline) {}
    Ok(())
}
