//! Who may make a request. This comes before any routing.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONNECTION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use ipc::config::RpcdConfig;
use subtle::ConstantTimeEq;

use crate::api::{self, Code, Problem};
use crate::caller::Caller;
use crate::http::{Cause, header, text, upgrade};

pub enum Admission {
    /// Anyone may ask this.
    Public,
    Trusted,
}

/// For one connection.
pub struct Gate {
    peer: SocketAddr,
    local: SocketAddr,
    owner: OnceLock<Result<u32, String>>,
}

impl Gate {
    pub fn new(peer: SocketAddr, local: SocketAddr) -> Self {
        Self { peer, local, owner: OnceLock::new() }
    }

    /// The user is known once a check has needed it.
    pub fn caller(&self) -> Caller {
        match self.owner.get() {
            Some(&Ok(uid)) => Caller::User(uid),
            _ => Caller::Address(self.peer),
        }
    }

    pub fn check(
        &self,
        config: &RpcdConfig,
        request: &Request,
    ) -> Result<Admission, Box<Response>> {
        let headers = request.headers();
        let upgrading = upgrade::is_websocket(headers);
        if request.uri().path() == "/health" && !upgrading {
            return Ok(Admission::Public);
        }
        let fault = if headers.contains_key(AUTHORIZATION) { "wrong secret" } else { "no secret" };
        let challenge = [(WWW_AUTHENTICATE, "Bearer")];
        let refusal = match &config.secret {
            Some(secret) if has_token(headers, secret) => return Ok(Admission::Trusted),
            Some(_) if upgrading => {
                Cause::attach(fault, (StatusCode::UNAUTHORIZED, challenge, [(CONNECTION, "close")]))
            }
            Some(_) => {
                let refusal = refuse(request, Code::Unauthorized, "unauthorized".to_owned());
                Cause::attach(fault, (challenge, refusal))
            }
            None => match self.check_without_secret(config, headers) {
                Ok(()) => return Ok(Admission::Trusted),
                Err(cause) => {
                    let advice = "set RPC_CLIENT_SECRET and send it as a token";
                    refuse(request, Code::Forbidden, format!("forbidden: {cause}; {advice}"))
                }
            },
        };
        Err(Box::new(refusal))
    }

    fn check_without_secret(&self, config: &RpcdConfig, headers: &HeaderMap) -> Result<(), String> {
        let host = header(headers, HOST);
        if headers.contains_key(HOST) && !is_own_host(host, config.trusted_uids.is_none()) {
            return Err("the Host header does not name this machine".to_owned());
        }
        let origin = header(headers, ORIGIN).split_once("://").map(|(_, authority)| authority);
        if headers.contains_key(ORIGIN) && !origin.is_some_and(|o| o.eq_ignore_ascii_case(host)) {
            return Err("the request comes from a web page of another origin".to_owned());
        }
        let Some(trusted) = &config.trusted_uids else { return Ok(()) };
        let look_up = || ipc::sockets::owner(self.peer, self.local).map_err(|e| e.to_string());
        match self.owner.get_or_init(look_up) {
            Ok(uid) if trusted.contains(uid) => Ok(()),
            Ok(uid) => Err(format!("uid {uid} may not use this daemon")),
            Err(error) => Err(format!("cannot tell which user is connecting ({error})")),
        }
    }
}

/// In the form that errors have on the request's path.
pub fn refuse(request: &Request, code: Code, message: String) -> Response {
    match api::owns(request.uri().path()) {
        true => Problem::new(code, message).into_response(),
        false => Cause::attach(&message, text(code.status(), &message)),
    }
}

fn has_token(headers: &HeaderMap, secret: &str) -> bool {
    let value = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    value.split_at_checked("bearer ".len()).is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(b"bearer ")
            && token.trim_ascii().ct_eq(secret.as_bytes()).into()
    })
}

/// A name in public DNS could be a web page's own, pointed at this machine.
fn is_own_host(host: &str, on_network: bool) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
    let last_label = name.rsplit('.').next().unwrap_or(name).to_ascii_lowercase();
    let private = !name.contains('.') || matches!(&*last_label, "local" | "internal" | "svc");
    name.parse::<IpAddr>().is_ok() || last_label == "localhost" || on_network && private
}
