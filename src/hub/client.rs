//! Requests to the Hub, with its standard settings.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::Body;
use ureq::http::{Request, Response, request::Builder};

use crate::http::{self, Http, TRIES, setting};

pub struct Client {
    pub http: Http,
    pub endpoint: String,
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

fn folder(name: &str) -> Option<PathBuf> {
    setting(name).map(|path| crate::files::expand_home(&path))
}

fn home() -> PathBuf {
    let caches = || folder("XDG_CACHE_HOME").unwrap_or_else(|| crate::files::expand_home("~/.cache"));
    folder("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache() -> PathBuf {
    folder("HF_HUB_CACHE").or_else(|| folder("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

/// As one part of a URL's path.
pub fn escaped(part: &str) -> String {
    const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(part, UNSAFE).to_string()
}

impl Client {
    pub fn new() -> Self {
        Self::with(TRIES, Duration::from_secs(120))
    }

    /// For a question that the cache can answer too.
    pub fn impatient() -> Self {
        Self::with(1, Duration::from_secs(3))
    }

    fn with(tries: u32, patience: Duration) -> Self {
        let saved =
            || std::fs::read_to_string(folder("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
        let token = setting("HF_TOKEN").or_else(saved).map(|token| token.trim().to_string());
        Self {
            http: Http::new(
                tries,
                patience,
                token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            ),
            endpoint: setting("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into()),
        }
    }

    pub fn has_token(&self) -> bool {
        self.http.token.is_some()
    }

    /// To a path of the Hub, or to a whole URL. The token goes to the Hub alone.
    pub fn request(&self, method: &str, target: &str) -> Builder {
        let url = if target.contains("://") { target.into() } else { format!("{}/{target}", self.endpoint) };
        let token = self.http.token.as_ref().filter(|_| url.starts_with(&format!("{}/", self.endpoint)));
        let request = Request::builder().method(method).uri(url);
        token
            .into_iter()
            .fold(request, |request, token| request.header("authorization", format!("Bearer {token}")))
    }

    pub fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T> {
        json(self.http.send(|| Ok(self.request("GET", target).body(())?))?)
    }

    pub fn post(&self, target: &str, kind: &str, body: &str) -> Result<Response<Body>> {
        self.http.send(|| Ok(self.request("POST", target).header("content-type", kind).body(body)?))
    }
}

pub fn json<T: DeserializeOwned>(response: Response<Body>) -> Result<T> {
    http::json(response).context("the answer is not the Hub's; check HF_ENDPOINT")
}
