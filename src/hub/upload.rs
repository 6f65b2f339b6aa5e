//! Files into a model repository, as one commit. Large ones go through LFS, which skips any that
//! the Hub already has.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::SendBody;

use super::Repository;
use super::client::{self, Client, escaped};
use crate::files;
use crate::http::{Refusal, header};
use crate::progress::Transfer;

const JSON: &str = "application/json";
const LFS: &str = "application/vnd.git-lfs+json";

/// A repository that is ready to be written to.
pub struct Remote {
    client: Client,
    repository: Repository,
    pub is_private: bool,
    pub files: Vec<String>,
}

/// Where a large file is to be sent, and who is then to be told.
#[derive(Deserialize)]
struct Action {
    href: String,
    #[serde(default)]
    header: BTreeMap<String, String>,
}

impl Remote {
    /// Makes the repository, unless it is there.
    pub fn open(repository: Repository, private: bool) -> Result<Self> {
        let client = Client::new();
        ensure!(!client::is_offline(), "HF_HUB_OFFLINE is set; unset it");
        ensure!(
            client.has_token(),
            "there is no token; set HF_TOKEN to one that may write, or run `hf auth login`"
        );
        let (owner, name) = repository.id.split_once('/').expect("checked by `parse`");
        let asked = json!({"name": name, "organization": owner, "private": private});
        let created = client.post("api/repos/create", JSON, &asked.to_string());
        // A token may be allowed to write to a repository that it could not make.
        let info: Value = client
            .get(&repository.api(&format!("revision/{}", escaped(&repository.revision))))
            .map_err(|error| {
                explain(
                    created
                        .err()
                        .filter(|error| Refusal::lasting(error).is_none_or(|refusal| refusal.status != 409))
                        .unwrap_or(error),
                )
            })?;
        let names =
            info["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok(Self {
            files: names.map(Into::into).collect(),
            is_private: info["private"] == true,
            client,
            repository,
        })
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.client.endpoint, self.repository.id)
    }

    /// `added` gives the source of each name.
    pub fn commit(
        &self,
        added: &BTreeMap<String, PathBuf>,
        deleted: &[&String],
        summary: &str,
    ) -> Result<()> {
        let commit = || {
            let mut lines = vec![json!({"key": "header", "value": {"summary": summary, "description": ""}})];
            let large = self.large(added)?;
            for (name, path) in added {
                lines.push(if large.contains(name) {
                    let (oid, size) = (files::sha256(path)?, path.metadata()?.len());
                    self.send_large(name, path, &oid, size).with_context(|| name.clone())?;
                    json!({"key": "lfsFile", "value": {"path": name, "algo": "sha256", "oid": oid, "size": size}})
                } else {
                    let content = BASE64_STANDARD.encode(std::fs::read(path)?);
                    json!({"key": "file", "value": {"path": name, "encoding": "base64", "content": content}})
                });
            }
            lines.extend(deleted.iter().map(|name| json!({"key": "deletedFile", "value": {"path": name}})));
            self.client.post(&self.call("commit"), "application/x-ndjson", &(lines.iter().join("\n") + "\n"))
        };
        commit().map(drop).map_err(explain)
    }

    fn call(&self, name: &str) -> String {
        self.repository.api(&format!("{name}/{}", escaped(&self.repository.revision)))
    }

    /// The files that the Hub wants through LFS.
    fn large(&self, added: &BTreeMap<String, PathBuf>) -> Result<Vec<String>> {
        let describe = |(name, path): (&String, &PathBuf)| {
            let mut sample = Vec::new();
            File::open(path)?.take(512).read_to_end(&mut sample)?;
            anyhow::Ok(
                json!({"path": name, "size": path.metadata()?.len(), "sample": BASE64_STANDARD.encode(sample)}),
            )
        };
        let asked = json!({"files": added.iter().map(describe).collect::<Result<Vec<_>>>()?});
        let modes: Value =
            client::json(self.client.post(&self.call("preupload"), JSON, &asked.to_string())?)?;
        let large =
            modes["files"].as_array().into_iter().flatten().filter(|file| file["uploadMode"] == "lfs");
        Ok(large.filter_map(|file| file["path"].as_str()).map(Into::into).collect())
    }

    fn send_large(&self, name: &str, path: &PathBuf, oid: &str, size: u64) -> Result<()> {
        let (client, object) = (&self.client, json!({"oid": oid, "size": size}));
        let asked = json!({
            "operation": "upload", "transfers": ["basic", "multipart"], "hash_algo": "sha256",
            "objects": [object], "ref": {"name": self.repository.revision},
        });
        let batch = format!("{}.git/info/lfs/objects/batch", self.repository.id);
        let batch: Value = client::json(client.post(&batch, LFS, &asked.to_string())?)?;
        let answer = &batch["objects"][0];
        ensure!(answer["error"].is_null(), "the Hub refuses it: {}", answer["error"]["message"]);
        let action = |name: &str| Option::<Action>::deserialize(&answer["actions"][name]);
        let Some(upload) = action("upload")? else { return Ok(()) };

        let transfer = Transfer::start(&format!("Uploading {name}"), size);
        let put = |url: &str, bytes: Range<u64>, headers: &BTreeMap<String, String>| {
            let response = client.http.send(|| {
                let mut file = File::open(path)?;
                file.seek(SeekFrom::Start(bytes.start))?;
                let request = ureq::http::Request::put(url).header("content-length", bytes.end - bytes.start);
                let request =
                    headers.iter().fold(request, |request, (name, value)| request.header(name, value));
                Ok(request.body(SendBody::from_owned_reader(file.take(bytes.end - bytes.start)))?)
            })?;
            transfer.reach(bytes.end);
            anyhow::Ok(header(&response, "etag").unwrap_or_default().to_string())
        };
        if let Some(chunk) = upload.header.get("chunk_size") {
            // The other keys are the numbers of the parts, from 1.
            let chunk: u64 = chunk.parse()?;
            let urls = upload
                .header
                .iter()
                .filter_map(|(key, url)| Some((key.parse::<u64>().ok().filter(|&number| number > 0)?, url)));
            let part = |(number, url): (u64, &String)| {
                let bytes = ((number - 1) * chunk).min(size)..(number * chunk).min(size);
                anyhow::Ok(json!({"partNumber": number, "etag": put(url, bytes, &BTreeMap::new())?}))
            };
            let parts: Vec<_> = urls.sorted().map(part).try_collect()?;
            client.post(&upload.href, LFS, &json!({"oid": oid, "parts": parts}).to_string())?;
        } else {
            put(&upload.href, 0..size, &upload.header)?;
        }
        action("verify")?
            .iter()
            .try_for_each(|verify| client.post(&verify.href, LFS, &object.to_string()).map(drop))
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    let remedy = match Refusal::lasting(&error).map(|refusal| refusal.status) {
        Some(401 | 403 | 404) => "check the name, and that your token may write there",
        _ => "the same command again skips the large files that have arrived",
    };
    error.context(remedy)
}
