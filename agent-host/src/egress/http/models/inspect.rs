//! Reads a request to a model by its structure: which addresses the provider would fetch, and which
//! tools the provider would run.
//!
//! The providers' APIs are read alike, since a gateway may take any of them. Text is only
//! text. Names are compared as [`json::normalised`] leaves them.

use std::{borrow::Cow, collections::BTreeSet};

use paddock_protocol::policy::ProviderTool;
use serde_json::value::RawValue;

use crate::egress::http::json::{self, Member};

const MAX_DEPTH: usize = 16;
const MAX_ADDRESSES: usize = 1000;
const MAX_ADDRESS_BYTES: usize = 8192;
const MAX_PROVIDER_TOOLS: usize = 32;

/// These keys hold the client's own data, such as a tool's schema or arguments, which no provider
/// acts on.
const OPAQUE: &[&str] = &[
    "args",
    "arguments",
    "clientmetadata",
    "inputexamples",
    "inputschema",
    "json",
    "jsonschema",
    "logitbias",
    "metadata",
    "outputschema",
    "parameters",
    "parametersjsonschema",
    "response",
    "responsejsonschema",
    "responseschema",
    "schema",
];
/// Each key holds an address to download, or an object with an address as its `url`.
const DOWNLOADS: &[&str] = &["audiourl", "fileuri", "fileurl", "imageurl", "videourl"];
/// Each key holds a server that the provider talks to, or objects with a server as their `url`.
const SERVERS: &[&str] =
    &["mcpservers", "serverurl", "streamablehttptransport", "uris", "webhookconfig"];
/// Tools that the client runs, and those of the provider's that reach no network. Any other tool is
/// taken to reach the network, so that a new tool is removed until a person has named it.
const OFFLINE_TOOLS: &[&str] = &[
    "apply_patch",
    "bash",
    "browser_toolset",
    "cache_point",
    "clock",
    "code_execution",
    "code_interpreter",
    "computer",
    "computer_toolset",
    "computer_use",
    "custom",
    "function",
    "function_declarations",
    "image_generation",
    "local_shell",
    "memory",
    "namespace",
    "programmatic_tool_calling",
    "shell",
    "text_editor",
    "tool_search",
    "tool_search_tool_bm25",
    "tool_search_tool_regex",
    "tool_spec",
    "video_read",
    "wait",
];
/// These tools reach only the servers that the request names, which the policy decides on.
const ADDRESSED_TOOLS: &[&str] = &["mcp_servers", "mcp_toolset"];
/// Keys of the request itself that turn a tool on.
const TOOL_OPTIONS: &[(&str, &str)] = &[("websearchoptions", "web_search"), ("plugins", "plugins")];
/// With these tools the provider calls the model again and again within one request.
const LOOPING_TOOLS: &[&str] =
    &["code_execution", "code_interpreter", "tool_search_tool_bm25", "tool_search_tool_regex"];

#[derive(Debug, Default)]
pub struct Inspection {
    pub addresses: BTreeSet<Address>,
    /// The provider's tools that the request uses and the policy names.
    pub tools: BTreeSet<ProviderTool>,
    pub removed_tools: BTreeSet<ProviderTool>,
    /// The request without the removed tools, if there are any.
    pub rewritten: Option<String>,
    /// How often the request lets the provider use a tool.
    pub max_tool_uses: Option<u64>,
    /// The provider runs a tool, whose results are more input.
    pub runs_tools: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    Download(String),
    Server(String),
}

/// What becomes of one value. `None` removes the value.
type Edited<'a> = Option<Cow<'a, str>>;

struct Inspector<'p> {
    inspection: Inspection,
    is_named: &'p dyn Fn(&ProviderTool) -> bool,
}

/// Where a value is. An array's items have the array's place.
#[derive(Clone, Copy)]
struct Place<'k> {
    parent: &'k str,
    key: &'k str,
    depth: usize,
}

pub fn read(body: &[u8], is_named: &dyn Fn(&ProviderTool) -> bool) -> Result<Inspection, String> {
    let request: &RawValue = serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let mut inspector = Inspector { inspection: Inspection::default(), is_named };
    let edited = inspector.object(request, Place { parent: "", key: "", depth: 0 })?;
    if let Some(Cow::Owned(rewritten)) = edited {
        inspector.inspection.rewritten = Some(rewritten);
    }
    Ok(inspector.inspection)
}

impl Inspector<'_> {
    fn value<'a>(&mut self, value: &'a RawValue, place: Place<'_>) -> Result<Edited<'a>, String> {
        if place.depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        match value.get().as_bytes().first() {
            Some(b'{') => return self.object(value, place),
            Some(b'[') => return self.array(value, place),
            Some(b'"') => self.string(value, place)?,
            _ => {}
        }
        Ok(Some(value.get().into()))
    }

    fn array<'a>(&mut self, array: &'a RawValue, place: Place<'_>) -> Result<Edited<'a>, String> {
        let items = json::items(array).map_err(|error| error.to_string())?;
        let inside = Place { depth: place.depth + 1, ..place };
        let mut kept = Vec::new();
        for item in &items {
            kept.extend(self.value(item, inside)?);
        }
        if kept.len() == items.len() && kept.iter().all(is_unchanged) {
            return Ok(Some(array.get().into()));
        }
        // Providers refuse an empty list of tools in the request itself.
        let is_needed = !kept.is_empty() || place.depth > 1 || place.key != "tools";
        Ok(is_needed.then(|| format!("[{}]", kept.join(",")).into()))
    }

    fn object<'a>(&mut self, object: &'a RawValue, place: Place<'_>) -> Result<Edited<'a>, String> {
        let members = json::members(object).map_err(|error| error.to_string())?;
        let kind = json::find(&members, "type")
            .map(|kind| json::short_string(kind, 200).unwrap_or_default());
        let is_tool = ["tools", "definition"].contains(&place.key);
        if is_tool
            && let Some(kind) = &kind
            && !self.keeps_typed_tool(kind, &members)?
        {
            return Ok(None);
        }
        let kind = kind.map(|kind| json::normalised(&kind));
        // Gemini has one key for each tool. Elsewhere a tool without a type is the client's, and
        // has a name.
        let has_tool_keys = is_tool && kind.is_none() && json::find(&members, "name").is_none();

        let mut kept: Vec<(&Member<'a>, Cow<'a, str>)> = Vec::new();
        for member in &members {
            let key = member.name.as_str();
            let option = TOOL_OPTIONS.iter().find(|(option, _)| place.depth == 0 && *option == key);
            let tool = match option {
                _ if member.value.get() == "null" => None,
                Some((_, tool)) => Some((*tool).to_owned()),
                None if has_tool_keys
                    || (is_tool && ["googlesearch", "urlcontext"].contains(&key)) =>
                {
                    json::short_string(member.written, 200)
                }
                None => None,
            };
            if let Some(tool) = tool
                && !self.keeps_tool(&tool, false)?
            {
                continue;
            }
            match self.member(member, kind.as_deref(), place)? {
                Some(value) => kept.push((member, value)),
                // A block that defines a tool in the middle of a conversation goes with its tool.
                None if place.depth > 0 && ["definition", "tool"].contains(&key) => {
                    return Ok(None);
                }
                None => {}
            }
        }
        if place.depth == 0 {
            self.drop_choice_of_removed_tools(&mut kept);
        }
        if kept.len() == members.len() && kept.iter().all(|(_, value)| is_unchanged(value)) {
            return Ok(Some(object.get().into()));
        }
        let written: Vec<String> =
            kept.iter().map(|(member, value)| format!("{}:{value}", member.written)).collect();
        Ok((!has_tool_keys || !kept.is_empty())
            .then(|| format!("{{{}}}", written.join(",")).into()))
    }

    /// `kind` is the type of the member's object.
    fn member<'a>(
        &mut self,
        Member { name, value, .. }: &Member<'a>,
        kind: Option<&str>,
        object: Place<'_>,
    ) -> Result<Edited<'a>, String> {
        // The guest names a prompt's variables, and their values are content.
        let key = if object.key == "variables" { "content" } else { name.as_str() };
        if is_opaque(key, kind.unwrap_or(object.key)) {
            return Ok(Some(value.get().into()));
        }
        if ["maxuses", "maxtoolcalls"].contains(&key) {
            self.inspection.max_tool_uses =
                self.inspection.max_tool_uses.max(value.get().parse().ok());
        }
        let is_fetch_tool = kind.is_some_and(|kind| kind.starts_with("webfetch"));
        let key = if key == "alloweddomains" && is_fetch_tool { "fetcheddomains" } else { key };
        self.value(value, Place { parent: object.key, key, depth: object.depth + 1 })
    }

    fn string(
        &mut self,
        string: &RawValue,
        Place { parent, key, .. }: Place<'_>,
    ) -> Result<(), String> {
        let holder = if key == "url" { parent } else { key };
        let is_download = DOWNLOADS.contains(&holder)
            || [("source", "url"), ("s3location", "uri")].contains(&(parent, key))
            || (key == "filedata"
                && string.get().get(1..5).is_some_and(|start| start.eq_ignore_ascii_case("http")));
        let address: fn(String) -> Address = match key {
            _ if is_download => Address::Download,
            _ if SERVERS.contains(&holder) => Address::Server,
            "fetcheddomains" => |domain| Address::Download(format!("https://{domain}")),
            _ => return Ok(()),
        };
        if string.get().starts_with("\"data:") {
            return Ok(());
        }
        let text =
            json::short_string(string, MAX_ADDRESS_BYTES).ok_or("an address in it is too long")?;
        let address = address(text);
        self.inspection.runs_tools |= matches!(address, Address::Server(_));
        self.inspection.addresses.insert(address);
        match self.inspection.addresses.len() > MAX_ADDRESSES {
            true => Err(format!("it names more than {MAX_ADDRESSES} addresses")),
            false => Ok(()),
        }
    }

    fn keeps_typed_tool(&mut self, kind: &str, members: &[Member<'_>]) -> Result<bool, String> {
        if kind == "mcp"
            && json::find(members, "serverurl").is_some()
            && json::find(members, "connectorid").is_none()
        {
            return Ok(true);
        }
        let containers =
            ["container", "environment"].iter().filter_map(|key| json::find(members, key));
        let has_network =
            containers.filter_map(|container| json::members(container).ok()).any(|container| {
                let policy = json::find(&container, "networkpolicy")
                    .and_then(|policy| json::members(policy).ok());
                policy.is_some_and(|policy| {
                    json::find(&policy, "type").is_none_or(|kind| kind.get() != "\"disabled\"")
                })
            });
        self.keeps_tool(kind, has_network)
    }

    fn keeps_tool(&mut self, written: &str, has_network: bool) -> Result<bool, String> {
        let tool: ProviderTool = written.parse()?;
        let is_harmless =
            OFFLINE_TOOLS.iter().chain(ADDRESSED_TOOLS).any(|known| *known == tool.as_str());
        if is_harmless && !has_network {
            self.inspection.runs_tools |= LOOPING_TOOLS.contains(&tool.as_str());
            return Ok(true);
        }
        let Inspection { tools, removed_tools, runs_tools, .. } = &mut self.inspection;
        if tools.len() + removed_tools.len() > MAX_PROVIDER_TOOLS {
            return Err(format!("it names more than {MAX_PROVIDER_TOOLS} of the provider's tools"));
        }
        let is_named = (self.is_named)(&tool);
        *runs_tools |= is_named;
        if is_named { tools } else { removed_tools }.insert(tool);
        Ok(is_named)
    }

    /// A provider refuses a request that chooses a tool which it does not have.
    fn drop_choice_of_removed_tools(&self, kept: &mut Vec<(&Member<'_>, Cow<'_, str>)>) {
        let removed = &self.inspection.removed_tools;
        let has_tools = kept.iter().any(|(member, _)| member.name == "tools");
        kept.retain(|(member, value)| match member.name.as_str() {
            _ if removed.is_empty() => true,
            "toolchoice" => has_tools && !removed.iter().any(|tool| value.contains(tool.as_str())),
            "paralleltoolcalls" => has_tools,
            // Bedrock lists its tools here, and Gemini only its choice among them.
            "toolconfig" => has_tools || value.contains("toolSpec"),
            _ => true,
        });
    }
}

/// Whether a key holds the client's own data. `holder` is the type of the key's object, or the key
/// of an object without a type.
pub(super) fn is_opaque(key: &str, holder: &str) -> bool {
    OPAQUE.contains(&key) || (key == "input" && holder.ends_with("tooluse"))
}

#[expect(clippy::ptr_arg, reason = "the variant is what is asked about")]
fn is_unchanged(value: &Cow<'_, str>) -> bool {
    matches!(value, Cow::Borrowed(_))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn inspection(request: &Value) -> Inspection {
        read(request.to_string().as_bytes(), &|tool| tool.as_str() == "web_fetch").unwrap()
    }

    fn message(part: Value) -> Value {
        json!({"messages": [{"role": "user", "content": [part]}]})
    }

    #[test]
    fn every_address_that_a_provider_would_fetch_is_found() {
        const URL: &str = "https://a.test";
        let image = json!({"type": "image", "source": {"type": "url", "url": URL}});
        for request in [
            message(image.clone()),
            message(json!({"type": "tool_result", "content": [image]})),
            message(json!({"type": "image_url", "image_url": {"url": URL}})),
            json!({"input": [{"content": [{"type": "input_file", "file_url": URL}]}]}),
            json!({"prompt": {"variables": {"schema": {"image_url": URL}}}}),
            message(json!({"image": {"source": {"s3Location": {"uri": URL}}}})),
            json!({"contents": {"parts": [{"fileData": {"file_uri": URL}}]}}),
            json!({"tools": [{"type": "web_fetch_20250910", "allowed_domains": ["a.test"]}]}),
        ] {
            let found = inspection(&request).addresses;
            assert_eq!(found, [Address::Download(URL.into())].into(), "{request}");
        }
        for request in [
            json!({"mcp_servers": [{"type": "url", "url": URL, "name": "x"}]}),
            json!({"tools": [{"type": "mcp", "server_url": URL}]}),
            json!({"tools": [{"mcpServers": [{"streamableHttpTransport": {"url": URL}}]}]}),
        ] {
            let found = inspection(&request).addresses;
            assert_eq!(found, [Address::Server(URL.into())].into(), "{request}");
        }
    }

    #[test]
    fn text_and_the_clients_own_tools_are_left_alone() {
        let nested = json!({"image_url": "https://a.test", "tools": [{"type": "web_search"}]});
        for request in [
            message(json!({"type": "text", "text": nested.to_string()})),
            message(json!({"type": "tool_use", "name": "WebFetch", "input": nested})),
            message(json!({"type": "web_search_result", "url": "https://a.test"})),
            message(json!({"image_url": {"url": "data:image/png;base64,AAAA"}})),
            json!({"tools": [{"name": "web_search", "input_schema": nested}, {"type": "bash_20250124"}]}),
            json!({"tools": [{"type": "function", "function": {"parameters": nested}}]}),
            json!({"tools": [{"functionDeclarations": [{"parametersJsonSchema": nested}]}]}),
            json!({"toolConfig": {"tools": [{"toolSpec": {"inputSchema": nested}}, {"cachePoint": {}}]}}),
            message(json!({"toolUse": {"input": nested}})),
            message(json!({"toolResult": {"content": [{"json": nested}]}})),
            json!({"contents": [{"parts": [{"functionCall": {"args": nested}}]}]}),
        ] {
            let inspection = inspection(&request);
            assert!(inspection.addresses.is_empty() && inspection.rewritten.is_none(), "{request}");
        }
    }

    #[test]
    fn a_tool_that_reaches_the_network_is_removed_with_whatever_chooses_it() {
        let own = json!({"name": "bash"});
        let search = json!({"type": "web_search_20250305", "name": "web_search"});
        let online =
            json!({"type": "shell", "environment": {"network_policy": {"type": "allowlist"}}});
        let added = json!({"type": "tool_addition", "tool": {"definition": search}});
        for (request, left, removed) in [
            (
                json!({"tools": [search, own], "tool_choice": "auto"}),
                json!({"tools": [own], "tool_choice": "auto"}),
                "web_search",
            ),
            (
                json!({"tools": [own, search], "tool_choice": {"name": "web_search"}}),
                json!({"tools": [own]}),
                "web_search",
            ),
            (
                json!({"tools": [online], "tool_choice": "required", "n": 1}),
                json!({"n": 1}),
                "shell",
            ),
            (json!({"tools": [{"type": "mcp", "connector_id": "gmail"}]}), json!({}), "mcp"),
            (json!({"tools": [{"type": "teleport_20270101"}]}), json!({}), "teleport"),
            (json!({"web_search_options": {}}), json!({}), "web_search"),
            (
                json!({"tools": {"googleSearch": {}, "urlContext": {}}}),
                json!({"tools": {"urlContext": {}}}),
                "web_search",
            ),
            (
                json!({"input": [{"tools": [search]}]}),
                json!({"input": [{"tools": []}]}),
                "web_search",
            ),
            (message(added), json!({"messages": [{"role": "user", "content": []}]}), "web_search"),
        ] {
            let inspection = inspection(&request);
            assert_eq!(
                serde_json::from_str::<Value>(&inspection.rewritten.unwrap()).unwrap(),
                left
            );
            assert_eq!(inspection.removed_tools, [removed.parse().unwrap()].into(), "{request}");
        }
    }

    #[test]
    fn what_a_provider_might_read_otherwise_is_refused() {
        let deep = format!("{{\"a\": {}{}}}", "[".repeat(99), "]".repeat(99));
        for body in
            [r#"{"tools": [], "t\u006fols": []}"#, r#"{"a_b": 1, "aB": 2}"#, "[]", "{} {}", &deep]
        {
            assert!(read(body.as_bytes(), &|_| false).is_err(), "{body}");
        }
    }
}
