//! Serves the page and its data, on loopback.
//!
//! Other users of the machine can reach the port, so every request needs the token. Other sites can
//! point a name of their own at the port, so the `Host` header must be one of loopback's names.

mod http;
mod routes;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::{Method, StatusCode};
use lanescope_store::Trace;
use serde::Deserialize;
use subtle::ConstantTimeEq;

use self::http::{Request, Response};
use self::routes::Api;
use crate::{Index, Sources, page};

/// One of the traces that the page shows.
pub struct Side {
    pub title: String,
    pub index: Index,
}

/// Writes the events that touch a window of the trace to a file, in Perfetto's format.
pub type ExportPerfetto = fn(&Trace, &RangeInclusive<i64>, &Path) -> anyhow::Result<()>;

/// All that the server answers from.
pub struct Session {
    /// One trace, or the two of a comparison.
    pub sides: Vec<Side>,
    /// What `diff` says of the two sides.
    pub difference: Option<serde_json::Value>,
    pub sources: Sources,
    pub sql_timeout: Duration,
    pub export_perfetto: ExportPerfetto,
}

pub struct Server {
    listener: TcpListener,
    port: u16,
    secrets: Secrets,
}

impl Server {
    /// Listens on loopback. Port 0 stands for any port that is free.
    pub fn bind(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let secrets = Secrets {
            token: random_secret()?,
            ticket: random_secret()?,
            is_ticket_spent: AtomicBool::new(false),
        };
        Ok(Self {
            port: listener.local_addr()?.port(),
            listener,
            secrets,
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!(
            "http://127.0.0.1:{}/?token={}",
            self.port, self.secrets.token
        )
    }

    /// A URL that works once. It is safe on a browser's command line, which all users can read.
    pub fn single_use_url(&self) -> String {
        format!(
            "http://127.0.0.1:{}/?ticket={}",
            self.port, self.secrets.ticket
        )
    }

    /// Answers requests until the process ends. It returns only if it cannot start.
    pub fn serve(self, session: Session) -> io::Result<Infallible> {
        let page = page::render(None);
        let api = Api::new(session);
        let respond = move |request: &Request| {
            self.secrets.admit(request)?;
            if request.method == Method::GET && request.path == "/" {
                return Ok(Response::new(
                    "text/html; charset=utf-8",
                    page.clone().into(),
                ));
            }
            api.answer(request)
        };
        http::serve(self.listener, move |request| {
            respond(request).unwrap_or_else(|early| early)
        })
    }
}

struct Secrets {
    token: String,
    /// The ticket can be traded for the token, once.
    ticket: String,
    is_ticket_spent: AtomicBool,
}

impl Secrets {
    /// Fails with the response to send instead: a refusal, or the redirect that a ticket buys.
    fn admit(&self, request: &Request) -> Result<(), Response> {
        #[derive(Deserialize)]
        struct Given {
            token: Option<String>,
            ticket: Option<String>,
        }
        if !matches!(&request.hosts[..], [host] if is_loopback(host)) {
            return Err(Response::error(
                StatusCode::FORBIDDEN,
                "the viewer answers only to localhost\n  fix: forward its port with ssh -L",
            ));
        }
        let given: Given = routes::parameters(request)?;
        if is_secret(given.ticket, &self.ticket) && !self.is_ticket_spent.swap(true, Relaxed) {
            return Err(Response::redirect(format!("/?token={}", self.token)));
        }
        if !is_secret(given.token, &self.token) {
            return Err(Response::error(
                StatusCode::FORBIDDEN,
                "the token is missing or wrong\n  fix: open the whole URL that `lanescope view` printed",
            ));
        }
        Ok(())
    }
}

fn random_secret() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Compares in constant time, so that the time taken does not tell how much of a guess was right.
fn is_secret(guess: Option<String>, secret: &str) -> bool {
    guess.is_some_and(|guess| guess.as_bytes().ct_eq(secret.as_bytes()).into())
}

/// Accepts any port, since ssh may forward another one to ours.
fn is_loopback(host: &str) -> bool {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    };
    ["127.0.0.1", "localhost", "[::1]"]
        .iter()
        .any(|own| name.eq_ignore_ascii_case(own))
}
