//! OpenAI-compatible chat endpoints, and a record of their replies so that none is paid for twice.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use ureq::http::{Request, Uri};

use crate::http::{self, Http, Refusal, TRIES, setting};
use crate::progress;

pub const REPLIES: &str = "replies.jsonl";

/// The requests under way at once, unless the user says otherwise.
pub const CONCURRENCY: usize = 4;

pub struct Endpoint {
    pub model: String,
    url: String,
    http: Http,
}

impl Endpoint {
    /// From `MODEL[@URL][#KEY_VARIABLE]`. `OPENAI_API_KEY` is sent unasked to the default URL alone.
    pub fn parse(address: &str) -> Result<Self> {
        let usual = setting("OPENAI_BASE_URL").unwrap_or("https://api.openai.com/v1".into());
        let (address, variable) =
            address.rsplit_once('#').map_or((address, None), |(rest, name)| (rest, Some(name)));
        let (model, url) =
            address.find("@http").map_or((address, &*usual), |at| (&address[..at], &address[at + 1..]));
        let is_plain = url.parse::<Uri>().is_ok_and(|uri| {
            uri.scheme().is_some()
                && uri.query().is_none()
                && uri.authority().is_some_and(|host| !host.as_str().contains('@'))
        });
        ensure!(
            is_plain && !model.is_empty() && !model.contains("://"),
            "write an endpoint as MODEL@URL or MODEL@URL#KEY_VARIABLE, such as qwen@http://localhost:8080/v1, with no key in it"
        );
        let base = |url: &str| url.trim_end_matches('/').trim_end_matches("/chat/completions").to_string();
        let token = match variable {
            Some(name) => Some(
                setting(name)
                    .with_context(|| format!("the variable named after the # of {model} is not set"))?,
            ),
            None => setting("OPENAI_API_KEY").filter(|_| base(url) == base(&usual)),
        };
        Ok(Self {
            model: model.into(),
            url: base(url) + "/chat/completions",
            http: Http::new(TRIES, Duration::from_secs(300), token),
        })
    }

    fn request(&self, prompt: &str, attempt: usize) -> String {
        let messages = [json!({"role": "user", "content": prompt})];
        let mut request = json!({"model": self.model, "messages": messages, "temperature": attempt.min(1), "max_completion_tokens": 2048});
        if attempt > 0 {
            request["seed"] = attempt.into();
        }
        request.to_string()
    }

    fn send(&self, body: &str) -> Result<String> {
        let reply: Value = http::json(self.http.send(|| {
            let request = Request::post(&self.url).header("content-type", "application/json");
            let authorised = |request: ureq::http::request::Builder, key| {
                request.header("authorization", format!("Bearer {key}"))
            };
            Ok(self.http.token.iter().fold(request, authorised).body(body)?)
        })?)?;
        let message = reply["choices"][0].get("message").context("its answer is no chat completion")?;
        let is_silent = reply["choices"][0]["finish_reason"] == "length"
            && message["content"].as_str().is_none_or(str::is_empty);
        ensure!(!is_silent, "it has spent all its tokens on thinking; use a model that answers directly");
        Ok(self.http.without_token(message["content"].as_str().unwrap_or_default()))
    }
}

/// Asks a few at a time, and writes each reply down as it comes.
pub struct Asker {
    known: Mutex<(HashMap<String, String>, File)>,
    pool: rayon::ThreadPool,
}

impl Asker {
    pub fn open(folder: &Path, concurrency: usize) -> Result<Self> {
        let path = folder.join(REPLIES);
        let open = || {
            let mut file = File::options().create(true).append(true).open(&path)?;
            let bytes = std::fs::read(&path)?;
            // A kill may have cut the last line short.
            if bytes.last().is_some_and(|&last| last != b'\n') {
                writeln!(file)?;
            }
            let known = bytes
                .split(|&byte| byte == b'\n')
                .filter_map(|line| serde_json::from_slice::<(String, String)>(line).ok());
            std::io::Result::Ok((known.collect(), file))
        };
        let known = open().with_context(|| format!("cannot write {}", path.display()))?.into();
        Ok(Self { known, pool: rayon::ThreadPoolBuilder::new().num_threads(concurrency).build()? })
    }

    /// The reply to each prompt, without any thinking aloud; empty where the endpoint rejects that one
    /// prompt. Attempts after the first, which is 0, are sampled.
    pub fn ask(&self, endpoint: &Endpoint, prompts: &[String], attempt: usize) -> Result<Vec<String>> {
        let known = || self.known.lock().expect("no panic holds it");
        let key = |prompt: &String| {
            hex::encode(Sha256::digest(format!("{} {}", endpoint.url, endpoint.request(prompt, attempt))))
        };
        let new =
            prompts.iter().unique().filter(|prompt| !known().0.contains_key(&key(prompt))).collect_vec();
        let task = progress::task(&format!("Asking {}", endpoint.model), new.len(), "replies");
        let ask = |prompt: &&String| {
            let sent = endpoint.send(&endpoint.request(prompt, attempt));
            task.advance(1);
            match sent {
                Err(error)
                    if Refusal::lasting(&error)
                        .is_some_and(|refusal| [400, 413, 422].contains(&refusal.status)) =>
                {
                    Ok(Some(error))
                }
                sent => {
                    let (entry, (replies, file)) = ((key(prompt), sent?), &mut *known());
                    file.write_all(format!("{}\n", json!(entry)).as_bytes())?;
                    replies.extend([entry]);
                    anyhow::Ok(None)
                }
            }
        };
        let failed = || {
            format!(
                "{} at {} has failed; check its URL, model and key. The same command goes on from here",
                endpoint.model, endpoint.url
            )
        };
        let rejections: Vec<_> = self
            .pool
            .install(|| new.par_iter().map(ask).filter_map(Result::transpose).collect::<Result<_>>())
            .with_context(failed)?;
        let rejected = rejections.len();
        if let Some(error) = rejections.into_iter().next() {
            if attempt == 0
                && rejected == prompts.iter().unique().count()
                && (rejected > 1 || known().0.is_empty())
            {
                return Err(error.context(failed()));
            }
            progress::note(format!("{} rejected {rejected} prompts; for one, {error}", endpoint.model));
        }
        let spoken = |reply: &String| reply.rsplit("</think>").next().unwrap_or_default().trim().into();
        Ok(prompts.iter().map(|prompt| known().0.get(&key(prompt)).map(spoken).unwrap_or_default()).collect())
    }
}
