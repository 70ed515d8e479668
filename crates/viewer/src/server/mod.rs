//! Serves the page and its data, on loopback.
//!
//! Other users of the machine can reach the port, so data needs the token. Other sites can point a name of their own
//! at it, so the Host header must be one of loopback's.

mod http;
mod routes;

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use lanescope_store::Trace;
use serde::Deserialize;

use self::http::{Request, Response};
use self::routes::Turns;
use crate::{Index, Sources, page};

const MAX_CONNECTIONS: usize = 256;
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(10);

/// One trace.
pub struct Side {
    pub title: String,
    pub index: Index,
    /// Only SQL and downloads need it, and another tool's file takes long to open.
    pub trace: OnceLock<Trace>,
    pub open: Box<dyn Fn() -> anyhow::Result<Trace> + Send + Sync>,
}

pub struct Content {
    /// One, or the two of a comparison.
    pub sides: Vec<Side>,
    pub difference: Option<serde_json::Value>,
    pub sources: Sources,
    pub sql_timeout: Duration,
}

pub struct Server {
    listener: TcpListener,
    port: u16,
    token: String,
    /// Can be traded for the token, once.
    ticket: String,
    is_ticket_spent: AtomicBool,
    turns: Turns,
}

fn secret() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Its time does not tell how much of the guess was right.
fn is_secret(guess: Option<&str>, secret: &str) -> bool {
    let differences = |guess: &str| {
        guess
            .bytes()
            .zip(secret.bytes())
            .fold(0, |bits, (a, b)| std::hint::black_box(bits | a ^ b))
    };
    guess.is_some_and(|guess| guess.len() == secret.len() && differences(guess) == 0)
}

/// With any port, since ssh may forward another.
fn is_loopback(host: &str) -> bool {
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(host, |(name, _)| name);
    ["127.0.0.1", "localhost", "[::1]"]
        .iter()
        .any(|own| name.eq_ignore_ascii_case(own))
}

impl Server {
    /// Port 0 is any that is free.
    pub fn bind(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let (port, token, ticket) = (listener.local_addr()?.port(), secret()?, secret()?);
        Ok(Self {
            listener,
            port,
            token,
            ticket,
            is_ticket_spent: AtomicBool::new(false),
            turns: Turns::default(),
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/?token={}", self.port, self.token)
    }

    /// For a browser's command line, which all users of the machine can read.
    pub fn single_use_url(&self) -> String {
        format!("http://127.0.0.1:{}/?ticket={}", self.port, self.ticket)
    }

    pub fn serve(&self, content: &Content) -> ! {
        let (connections, page) = (AtomicUsize::new(0), page::render(None));
        std::thread::scope(|scope| {
            loop {
                let has_room = connections.load(Relaxed) < MAX_CONNECTIONS;
                let Some((stream, _)) = has_room.then(|| self.listener.accept().ok()).flatten()
                else {
                    std::thread::sleep(PAUSE_WHEN_FULL);
                    continue;
                };
                let (connections, page) = (&connections, &page);
                connections.fetch_add(1, Relaxed);
                let attend = move || {
                    let _ = self.attend(&stream, page, content);
                    connections.fetch_sub(1, Relaxed);
                };
                if std::thread::Builder::new()
                    .spawn_scoped(scope, attend)
                    .is_err()
                {
                    connections.fetch_sub(1, Relaxed);
                }
            }
        })
    }

    fn attend(&self, stream: &TcpStream, page: &str, content: &Content) -> io::Result<()> {
        let respond =
            || http::read(stream).and_then(|request| self.respond(&request, page, content));
        let response = catch_unwind(AssertUnwindSafe(respond)).unwrap_or_else(|_| {
            Err(Response::refusal(
                500,
                "this is a fault of lanescope's; its terminal says more",
            ))
        });
        http::write(stream, response.unwrap_or_else(|refusal| refusal))
    }

    fn respond(
        &self,
        request: &Request,
        page: &str,
        content: &Content,
    ) -> Result<Response, Response> {
        #[derive(Deserialize)]
        struct Secrets {
            token: Option<String>,
            ticket: Option<String>,
        }
        if !matches!(&request.hosts[..], [host] if is_loopback(host)) {
            return Err(Response::refusal(
                403,
                "the viewer answers only to localhost\n  fix: forward its port with ssh -L",
            ));
        }
        let Secrets { token, ticket } = routes::parameters(request)?;
        if is_secret(ticket.as_deref(), &self.ticket) && !self.is_ticket_spent.swap(true, Relaxed) {
            return Ok(Response::redirect(format!("/?token={}", self.token)));
        }
        if !is_secret(token.as_deref(), &self.token) {
            return Err(Response::refusal(
                403,
                "the token is missing or wrong\n  fix: open the whole URL that `lanescope view` printed",
            ));
        }
        match (&*request.method, &*request.path) {
            ("GET", "/") => Ok(Response::new("text/html; charset=utf-8", page.into())),
            _ => routes::answer(request, content, &self.turns),
        }
    }
}
