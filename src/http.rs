//! HTTP requests, sent again after a failure that may pass.

use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use ureq::http::{Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Body};

pub const TRIES: u32 = 6;

pub struct Http {
    agent: Agent,
    tries: u32,
    /// Servers like to repeat it in their errors.
    pub token: Option<String>,
}

/// A server has answered, with an error.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    /// The Hub's `X-Error-Code`, such as `GatedRepo`.
    pub code: String,
    message: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the server answers {} {}", self.status, self.message)
    }
}

impl std::error::Error for Refusal {}

impl Refusal {
    /// The one behind `error`, unless it may pass.
    pub fn lasting(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref::<Self>().filter(|refusal| !matches!(refusal.status, 408 | 429 | 500..))
    }
}

/// A variable of the environment, unless it is blank.
pub fn setting(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_string()).filter(|value| !value.is_empty())
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn json<T: DeserializeOwned>(mut response: Response<Body>) -> Result<T> {
    Ok(response.body_mut().with_config().limit(1 << 28).read_json()?)
}

pub fn pause(failures: u32) -> Duration {
    Duration::from_millis(125) * 2u32.pow(failures)
}

/// `Retry-After` is a number of seconds or a date.
fn asked_pause(response: &Response<Body>) -> Option<Duration> {
    let asked = header(response, "retry-after")?;
    let until = || {
        Some(
            (chrono::DateTime::parse_from_rfc2822(asked).ok()?.to_utc() - chrono::Utc::now())
                .as_seconds_f64(),
        )
    };
    Duration::try_from_secs_f64(asked.parse().ok().or_else(until)?.min(600.0)).ok()
}

impl Http {
    pub fn new(tries: u32, patience: Duration, token: Option<String>) -> Self {
        let config = Agent::config_builder()
            .user_agent(concat!("parammute/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(Some(patience.min(Duration::from_secs(10))))
            .timeout_connect(Some(patience.min(Duration::from_secs(10))))
            .timeout_recv_response(Some(patience))
            // A download that this cuts short goes on from where it was.
            .timeout_recv_body(Some(3 * patience));
        Self { agent: config.build().into(), tries, token }
    }

    /// The library would hand the token on to another port of a host, or else to no redirect at all.
    fn follow<B: AsSendBody>(&self, request: Request<B>) -> Result<Response<Body>> {
        let (is_get, mut uri, mut headers) =
            (request.method() == "GET", request.uri().clone(), request.headers().clone());
        let mut response = self.agent.run(request)?;
        for _ in 0..10 {
            let Some(location) =
                header(&response, "location").filter(|_| is_get && response.status().is_redirection())
            else {
                break;
            };
            let mut next = location.parse::<Uri>()?.into_parts();
            if next.authority.is_none() {
                (next.scheme, next.authority) = (uri.scheme().cloned(), uri.authority().cloned());
            }
            if (next.scheme.as_ref(), next.authority.as_ref()) != (uri.scheme(), uri.authority()) {
                headers.remove("authorization");
            }
            uri = Uri::from_parts(next)?;
            let mut request = Request::get(&uri).body(())?;
            request.headers_mut().clone_from(&headers);
            response = self.agent.run(request)?;
        }
        Ok(response)
    }

    /// Sends what `request` makes. `GET` follows redirects, and `HEAD` gives them back.
    pub fn send<B: AsSendBody>(&self, request: impl Fn() -> Result<Request<B>>) -> Result<Response<Body>> {
        let mut failures = 0;
        loop {
            let request = request()?;
            let first_failure = if request.method() == "HEAD" { 400 } else { 300 };
            let (asked, error) = match self.follow(request) {
                Ok(response) if response.status().as_u16() < first_failure => return Ok(response),
                Ok(response) => (asked_pause(&response), self.refusal(response).into()),
                Err(error) => (None, error),
            };
            failures += 1;
            if failures == self.tries || Refusal::lasting(&error).is_some() {
                return Err(error);
            }
            std::thread::sleep(asked.unwrap_or(pause(failures)));
        }
    }

    pub fn without_token(&self, text: &str) -> String {
        self.token.iter().fold(text.into(), |text, token| text.replace(token, "[token]"))
    }

    fn refusal(&self, mut response: Response<Body>) -> Refusal {
        let body = response.body_mut().read_json::<serde_json::Value>().unwrap_or_default();
        let told = header(&response, "x-error-message")
            .or(body["error"].as_str())
            .or(body["error"]["message"].as_str());
        Refusal {
            status: response.status().as_u16(),
            code: header(&response, "x-error-code").unwrap_or_default().into(),
            message: self.without_token(told.or(response.status().canonical_reason()).unwrap_or_default()),
        }
    }
}
