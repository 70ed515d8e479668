//! Connects hyper to a handler that may block, within limits on size, time and connections.
//!
//! One thread does all the network I/O. Each request is answered on a thread of tokio's blocking
//! pool, so a slow answer holds up no other.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{self, HeaderName};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: usize = 256 << 10;
const MAX_HEADERS: usize = 100;
const MAX_BODY_BYTES: u64 = 1 << 20;
const RESPONSE_CHUNK_BYTES: u64 = 1 << 18;
/// The time allowed for a request's head, and again for its body. It also ends idle connections.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(10);

/// Every response has these headers, which keep it out of caches and away from other sites.
const PRIVACY_HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

pub struct Request {
    pub method: Method,
    pub path: String,
    pub query: String,
    /// The values of all `Host` headers. A valid request has exactly one.
    pub hosts: Vec<String>,
    pub body: Bytes,
    /// Becomes true when the client closes its connection before it has the answer.
    pub is_abandoned: Arc<AtomicBool>,
}

pub struct Response {
    status: StatusCode,
    headers: Vec<(HeaderName, String)>,
    content: Content,
}

impl Response {
    pub fn new(content_type: &str, bytes: Vec<u8>) -> Self {
        Self {
            status: StatusCode::OK,
            headers: vec![(header::CONTENT_TYPE, content_type.into())],
            content: Content::from(bytes),
        }
    }

    pub fn json(bytes: Vec<u8>) -> Self {
        Self::new("application/json", bytes)
    }

    pub fn error(status: StatusCode, message: impl ToString) -> Self {
        let text = message.to_string().into_bytes();
        Self {
            status,
            ..Self::new("text/plain; charset=utf-8", text)
        }
    }

    pub fn redirect(location: String) -> Self {
        Self {
            status: StatusCode::SEE_OTHER,
            headers: vec![(header::LOCATION, location)],
            content: Content::from(Vec::new()),
        }
    }

    pub fn download(name: &str, file: File) -> io::Result<Self> {
        Ok(Self {
            status: StatusCode::OK,
            headers: vec![
                (header::CONTENT_TYPE, "application/octet-stream".into()),
                (
                    header::CONTENT_DISPOSITION,
                    format!("attachment; filename=\"{name}\""),
                ),
            ],
            content: Content {
                bytes_left: file.metadata()?.len(),
                reader: Box::new(file),
            },
        })
    }

    fn into_hyper(self) -> hyper::http::Result<hyper::Response<Content>> {
        let mut response = hyper::Response::builder().status(self.status);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        for (name, value) in PRIVACY_HEADERS {
            response = response.header(name, value);
        }
        response.body(self.content)
    }
}

/// A response's body. It is sent in chunks, since a download may be larger than memory.
struct Content {
    reader: Box<dyn Read + Send>,
    bytes_left: u64,
}

impl From<Vec<u8>> for Content {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            bytes_left: bytes.len() as u64,
            reader: Box::new(io::Cursor::new(bytes)),
        }
    }
}

impl Body for Content {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.bytes_left == 0 {
            return Poll::Ready(None);
        }
        let mut chunk = vec![0; self.bytes_left.min(RESPONSE_CHUNK_BYTES) as usize];
        self.bytes_left -= chunk.len() as u64;
        let read = self.reader.read_exact(&mut chunk);
        Poll::Ready(Some(read.map(|()| Frame::data(chunk.into()))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes_left)
    }
}

type Handler = Arc<dyn Fn(&Request) -> Response + Send + Sync>;

/// Answers requests for ever. It returns only if it cannot start.
pub fn serve(
    listener: std::net::TcpListener,
    handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
) -> io::Result<Infallible> {
    let handler: Handler = Arc::new(handler);
    let free_slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        loop {
            let slot = free_slots.clone().acquire_owned().await;
            let Ok((stream, _)) = listener.accept().await else {
                sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            };
            let handler = handler.clone();
            tokio::spawn(async move {
                // A connection that fails concerns only its own client.
                let _ = serve_connection(stream, handler).await;
                drop(slot);
            });
        }
    })
}

async fn serve_connection(stream: TcpStream, handler: Handler) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // hyper owns one handle of the socket. The other lets us watch for the client's leaving.
    let stream = stream.into_std()?;
    let socket = TcpStream::from_std(stream.try_clone()?)?;
    let mut stream = TimeoutStream::new(TcpStream::from_std(stream)?);
    stream.set_write_timeout(Some(WRITE_TIMEOUT));

    let service = service_fn(|request| async {
        let response = match receive(request).await {
            Ok(request) => answer(request, handler.clone(), &socket).await,
            Err(refusal) => refusal,
        };
        response.into_hyper()
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_headers(MAX_HEADERS)
        // Otherwise hyper would drop a request whose client has left, and free the connection's
        // slot while the handler still runs.
        .half_close(true)
        .serve_connection(TokioIo::new(Box::pin(stream)), service)
        .await;
    // To close with part of a request unread would reset the connection, and lose the refusal.
    let _ = timeout(LINGER_TIMEOUT, discard_input(socket)).await;
    served.map_err(io::Error::other)
}

async fn discard_input(mut socket: TcpStream) -> io::Result<u64> {
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
}

async fn receive(request: hyper::Request<Incoming>) -> Result<Request, Response> {
    let (head, body) = request.into_parts();
    match body.size_hint().exact() {
        Some(..=MAX_BODY_BYTES) => {}
        Some(_) => {
            return Err(Response::error(
                StatusCode::PAYLOAD_TOO_LARGE,
                "the request is over 1 MiB",
            ));
        }
        None => {
            let message = "the request needs one Content-Length";
            return Err(Response::error(StatusCode::LENGTH_REQUIRED, message));
        }
    }
    let Ok(Ok(body)) = timeout(READ_TIMEOUT, body.collect()).await else {
        return Err(Response::error(
            StatusCode::REQUEST_TIMEOUT,
            "the request is cut short",
        ));
    };
    let hosts = head.headers.get_all(header::HOST).iter();
    Ok(Request {
        hosts: hosts
            .map(|host| String::from_utf8_lossy(host.as_bytes()).into())
            .collect(),
        path: head.uri.path().into(),
        query: head.uri.query().unwrap_or_default().into(),
        method: head.method,
        body: body.to_bytes(),
        is_abandoned: Arc::default(),
    })
}

/// Runs the handler, and tells it if the client leaves in the meantime.
async fn answer(request: Request, handler: Handler, socket: &TcpStream) -> Response {
    let is_abandoned = request.is_abandoned.clone();
    let mut work = pin!(tokio::task::spawn_blocking(move || handler(&request)));
    let mut next_byte = [0];
    let finished = tokio::select! {
        finished = &mut work => finished,
        Ok(0) | Err(_) = socket.peek(&mut next_byte) => {
            is_abandoned.store(true, Relaxed);
            work.await
        }
    };
    finished.unwrap_or_else(|_panic| {
        let message = "this is a fault of lanescope's; its terminal says more";
        Response::error(StatusCode::INTERNAL_SERVER_ERROR, message)
    })
}
