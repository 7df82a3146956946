//! How commands find the daemon and talk to it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::http::request::Builder;
use hyper::{Method, Uri};
use rpcd::api::Problem;
use rpcd::dial::{self, Answer, Body, Socket};
use serde::Serialize;
use serde::de::DeserializeOwned;
use supervisor::settings;

/// The daemon is in a sandbox, so what it sends is bounded here. This is a listing of a million files.
const MAX_JSON_BYTES: usize = 256 << 20;
const MAX_REFUSAL_BYTES: usize = 1 << 20;

#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Finding the daemon")]
pub struct Target {
    /// The daemon's address, in place of the next two
    #[arg(long, env = "COMPUTERD_URL", value_parser = url)]
    url: Option<String>,

    /// The daemon's port
    #[arg(long, env, default_value = settings::DEFAULT_PORT, value_parser = settings::port)]
    port: u16,

    /// The address that the daemon listens on [default: 127.0.0.1]
    #[arg(long, env, value_name = "ADDRESS", value_parser = settings::address)]
    listen_addr: Option<IpAddr>,

    /// A file that holds the secret, in place of the variable RPC_CLIENT_SECRET
    #[arg(long, env, value_name = "FILE", value_parser = settings::any_path)]
    rpc_client_secret_file: Option<PathBuf>,
}

fn url(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_end_matches('/');
    let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let usable =
        |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none();
    if url.parse().is_ok_and(usable) { Ok(url) } else { Err("must be an http:// or https:// URL") }
}

impl Target {
    pub fn client(&self) -> anyhow::Result<Client> {
        let secret = supervisor::secret::load(self.rpc_client_secret_file.as_deref())?;
        Ok(Client { secret, ..self.anonymous_client()? })
    }

    pub fn anonymous_client(&self) -> anyhow::Result<Client> {
        let address = self.listen_addr.filter(|address| !address.is_unspecified());
        let local = SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.port);
        let base = self.url.clone().unwrap_or_else(|| format!("http://{local}"));
        Ok(Client { http: dial::client(&base.parse()?)?, base, secret: None })
    }
}

/// Use it inside [`rpcd::block_on`]. Any answer but a success is an error; the API's are [`Problem`]s.
pub struct Client {
    http: dial::Client,
    base: String,
    secret: Option<String>,
}

impl Client {
    pub async fn send(&self, method: Method, path: &str, body: Body) -> anyhow::Result<Answer> {
        let request = self.request(path)?.method(method).body(body)?;
        let answer = self.http.request(request).await.map_err(|e| self.unreachable(e.into()))?;
        if answer.status().is_success() { Ok(answer) } else { Err(self.refusal(answer).await) }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        read_json(self.send(Method::GET, path, Body::empty()).await?).await
    }

    pub async fn post(&self, path: &str, json: &impl Serialize) -> anyhow::Result<Answer> {
        self.send(Method::POST, path, serde_json::to_vec(json)?.into()).await
    }

    pub async fn websocket(&self, path: &str) -> anyhow::Result<Socket> {
        match dial::websocket(&self.http, self.request(path)?).await {
            Ok(Ok(socket)) => Ok(socket),
            Ok(Err(answer)) => Err(self.refusal(answer).await),
            Err(error) => Err(self.unreachable(error)),
        }
    }

    fn request(&self, path: &str) -> anyhow::Result<Builder> {
        Ok(dial::request(format!("{}{path}", self.base).parse()?, self.secret.as_deref()))
    }

    fn unreachable(&self, error: anyhow::Error) -> anyhow::Error {
        anyhow!("no answer from the daemon at {}: {}", self.base, error.root_cause())
    }

    async fn refusal(&self, answer: Answer) -> anyhow::Error {
        let status = answer.status();
        if status == hyper::StatusCode::UNAUTHORIZED {
            let fault =
                if self.secret.is_some() { "has another secret" } else { "wants its secret" };
            let advice = "set RPC_CLIENT_SECRET or RPC_CLIENT_SECRET_FILE";
            return anyhow!("the daemon at {} {fault}; {advice}", self.base);
        }
        let body = read_body(answer, MAX_REFUSAL_BYTES).await.unwrap_or_default();
        serde_json::from_slice::<Problem>(&body).map(Into::into).unwrap_or_else(|_| {
            anyhow!(
                "{} answered {status}: {:.300}",
                self.base,
                String::from_utf8_lossy(&body).trim()
            )
        })
    }
}

pub async fn read_json<T: DeserializeOwned>(answer: Answer) -> anyhow::Result<T> {
    let body = read_body(answer, MAX_JSON_BYTES).await?;
    serde_json::from_slice(&body).context("cannot read the daemon's answer")
}

async fn read_body(answer: Answer, most: usize) -> anyhow::Result<Bytes> {
    match Limited::new(answer.into_body(), most).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(anyhow!("the daemon's answer is over {} MiB", most >> 20))
        }
        Err(error) => Err(anyhow!(error).context("the daemon's answer was cut short")),
    }
}

/// Text from the daemon, safe to show on one line of a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
