//! The links to LFS files that forges have given one session, by the addresses that the guest has in their place.

use std::{collections::VecDeque, sync::Mutex};

use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use serde_json::{Value, json};
use url::Url;

use crate::lock;

/// Git LFS is never more than a few batches ahead, and asks again for a link that has stopped working.
const MAX_LINKS: usize = 1024;
const MAX_LINK_BYTES: usize = 8192;

#[derive(Clone)]
pub struct Link {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
}

/// The newest come first.
#[derive(Default)]
pub struct Links(Mutex<VecDeque<(Url, Link)>>);

pub fn is_oid(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Link {
    pub fn download(url: Url) -> Self {
        Self { method: Method::GET, url, headers: HeaderMap::new() }
    }

    fn of_action(method: Method, action: &Value) -> Option<Self> {
        let url = action.get("href")?.as_str()?.parse().ok()?;
        let mut headers = HeaderMap::new();
        if method != Method::GET {
            let is_verify = method == Method::POST;
            let kind =
                if is_verify { "application/vnd.git-lfs+json" } else { "application/octet-stream" };
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
            headers.extend(is_verify.then(|| (header::ACCEPT, HeaderValue::from_static(kind))));
        }
        for (name, value) in action.get("header").and_then(Value::as_object).into_iter().flatten() {
            headers.insert(HeaderName::try_from(name).ok()?, value.as_str()?.try_into().ok()?);
        }
        // The proxy frames the body itself.
        headers.remove(header::TRANSFER_ENCODING);
        headers.remove(header::CONTENT_LENGTH);
        (action.to_string().len() <= MAX_LINK_BYTES).then_some(Self { method, url, headers })
    }
}

impl Links {
    pub fn find(&self, method: &Method, address: &Url) -> Option<Link> {
        let links = lock(&self.0);
        let found = links.iter().find(|(known, link)| known == address && link.method == method);
        found.map(|(_, link)| link.clone())
    }

    /// Keeps the links in the answer to the batch request at `batch`, unless the guest `can_follow` them
    /// itself, and puts addresses beside `batch` in their place.
    pub fn take_from(
        &self,
        answer: &mut Value,
        batch: &Url,
        is_download: bool,
        can_follow: impl Fn(&Url) -> bool,
    ) {
        let wanted: &[_] = match is_download {
            true => &[("download", Method::GET, "")],
            false => &[("upload", Method::PUT, ""), ("verify", Method::POST, "/verify")],
        };
        let mut links = lock(&self.0);
        for object in answer.get_mut("objects").and_then(Value::as_array_mut).into_iter().flatten()
        {
            let Some(oid) = object["oid"].as_str().filter(|oid| is_oid(oid)).map(String::from)
            else {
                continue;
            };
            for (name, method, suffix) in wanted {
                let Some(action) = object.pointer_mut(&format!("/actions/{name}")) else {
                    continue;
                };
                let Ok(address) = batch.join(&format!("{oid}{suffix}")) else { continue };
                links.retain(|(known, link)| *known != address || link.method != method);
                if let Some(link) = Link::of_action(method.clone(), action)
                    && !can_follow(&link.url)
                {
                    action["href"] = json!(address.as_str());
                    action["header"] = json!({});
                    links.push_front((address, link));
                    links.truncate(MAX_LINKS);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OBJECTS: &str = "https://forge.test/acme/web.git/info/lfs/objects";

    fn take(links: &Links, mut answer: Value, is_download: bool) -> Value {
        let batch = format!("{OBJECTS}/batch").parse().unwrap();
        links.take_from(&mut answer, &batch, is_download, |url| url.as_str().starts_with(OBJECTS));
        answer
    }

    #[test]
    fn only_links_that_lead_elsewhere_and_that_were_asked_for_are_kept() {
        let [far, near] = ["a", "b"].map(|digit| digit.repeat(64));
        let action =
            json!({"href": "https://store.test/x?sig=1", "header": {"Authorization": "T"}});
        let near_action = json!({"href": format!("{OBJECTS}/{near}")});
        let answer = json!({"objects": [
            {"oid": far, "actions": {"download": action, "upload": action}},
            {"oid": near, "actions": {"download": near_action}},
            {"oid": "../../../other", "actions": {"download": action}},
            {"oid": near, "actions": {"download": "text"}},
            7,
        ]});
        let links = Links::default();
        let mut expected = answer.clone();
        let address = format!("{OBJECTS}/{far}");
        expected["objects"][0]["actions"]["download"] = json!({"href": address, "header": {}});
        assert_eq!(take(&links, answer, true), expected);

        let link = links.find(&Method::GET, &address.parse().unwrap()).unwrap();
        assert_eq!(link.url.as_str(), "https://store.test/x?sig=1");
        assert_eq!(link.headers["authorization"], "T");
        assert!(links.find(&Method::PUT, &address.parse().unwrap()).is_none());
        assert_eq!(lock(&links.0).len(), 1);
    }

    #[test]
    fn the_oldest_links_make_room() {
        let upload = json!({"upload": {"href": "https://store.test/x"}});
        let oids = Vec::from_iter((0..=MAX_LINKS).map(|number| format!("{number:064}")));
        let objects = Vec::from_iter(oids.iter().map(|oid| json!({"oid": oid, "actions": upload})));
        let links = Links::default();
        take(&links, json!({"objects": objects}), false);
        let has = |oid| links.find(&Method::PUT, &format!("{OBJECTS}/{oid}").parse().unwrap());
        assert!(has(&oids[0]).is_none() && has(&oids[1]).is_some());
    }
}
