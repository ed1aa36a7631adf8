//! A request's input, as parts: each tool, each block of the system prompt, each turn and each
//! option. A part has a bound on its tokens, and a digest by which the next request's copy is known.
//!
//! Text has at most a token for each byte. Images and documents are bounded by what they are.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

use http::HeaderMap;
use serde_json::value::RawValue;

use super::{Address, fields::Fields, pdf};
use crate::egress::http::{
    head::header_text,
    json::{self, Member},
    models::inspect::is_opaque,
};

/// The bound of what only the model's context window limits.
pub const UNBOUNDED: u64 = 1 << 40;
/// What a provider adds to a prompt, without tools and with them.
const OVERHEAD_TOKENS: [u64; 2] = [1024, 4096];
/// The definition of one of the provider's own tools, which the request only names.
const BUILT_IN_TOOL_TOKENS: u64 = 6144;
/// Providers scale an image down, so each model has a most that one image can take.
const IMAGE_TOKENS: &[(&str, u64)] = &[("claude", 6400), ("gemini", 6400), ("4o-mini", 50_000)];
const OTHER_IMAGE_TOKENS: u64 = 36_000;
const MAX_DEPTH: usize = 20;

const CONVERSATIONS: &[&str] = &["contents", "input", "messages"];
/// The keys on the way to an image or a document. Anywhere else, such an object may be read as text.
const CONTENT_KEYS: &[&str] = &[
    "content",
    "document",
    "file",
    "filedata",
    "functionresponse",
    "image",
    "imageurl",
    "inlinedata",
    "output",
    "parts",
    "source",
    "toolresult",
    "video",
];
/// These keys hold an attachment itself, and these say where the provider finds one.
const PAYLOADS: &[&str] = &["bytes", "data", "filedata"];
const LOCATIONS: &[&str] = &["fileid", "fileuri", "fileurl", "imageurl", "url"];
/// These options decide how the rest is counted.
const SETTINGS: &[&str] = &[
    "additionalmodelrequestfields",
    "contextmanagement",
    "generationconfig",
    "reasoning",
    "thinking",
    "toolchoice",
    "toolconfig",
];
/// These options bring in input that the provider has stored, and that the proxy never saw.
const STORED_INPUT: &[&str] = &[
    "cachedcontent",
    "container",
    "continuationtoken",
    "conversation",
    "prompt",
    "promptvariables",
];
/// With a key or a type that starts like one of these, the provider leaves out parts of the input.
const OMISSIONS: &[&str] =
    &["clearat", "cleartooluses", "compact", "toolremoval", "transforms", "truncation"];
const REASONING: &[&str] = &[
    "reasoning",
    "reasoningcontent",
    "reasoningdetails",
    "redactedthinking",
    "thinking",
    "thought",
    "thoughtsignature",
];

/// The key is secret, so the guest cannot make two parts with one digest.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub fn digest(value: impl Hash) -> u64 {
    HASHER.hash_one(value)
}

#[derive(Default)]
pub struct Input {
    /// The digest of the model and the settings. A count holds only within one scope.
    pub scope: u64,
    pub turns: Vec<Part>,
    /// All that is not the conversation.
    pub context: Vec<Part>,
    pub overhead: u64,
    /// The digest of the id of the answer whose conversation the provider carries on.
    pub previous: Option<u64>,
    /// The provider brings in input that no part bounds.
    pub is_open_ended: bool,
    /// The provider may leave parts out, so a count is not of all the parts.
    pub may_omit: bool,
    /// The provider may first summarise the conversation, in a pass of its own.
    pub may_compact: bool,
    pub may_cache_long: bool,
}

#[derive(Default)]
pub struct Part {
    pub digest: u64,
    pub tokens: u64,
    /// The part has reasoning, which the provider counts or not depending on the turns after it.
    pub has_reasoning: bool,
    /// The digests of the ids of earlier output that the part stands for.
    pub stored_items: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Media {
    Image,
    Document,
    /// Audio, video, or a file of any kind.
    Other,
}

#[derive(Clone, Copy)]
struct Place<'k> {
    key: &'k str,
    depth: usize,
    is_content: bool,
    media: Option<Media>,
}

struct Reader {
    input: Input,
    part: Part,
    /// How many of the part's bytes are attachments, and so are no text.
    attached_bytes: u64,
    image_tokens: u64,
    largest_tool: u64,
    is_stored: bool,
    keeps_reasoning: bool,
    pdfs: pdf::Reader,
}

impl Input {
    pub(super) fn read(
        address: Address<'_>,
        headers: &HeaderMap,
        fields: &Fields<'_>,
    ) -> Result<Self, String> {
        let tools = json::find(&fields.members, "tools").and_then(|tools| json::items(tools).ok());
        let image_tokens = IMAGE_TOKENS.iter().find(|(family, _)| address.model.contains(family));
        let has_tools = tools.is_some() || fields.has("toolconfig");
        let mut reader = Reader {
            input: Self {
                overhead: OVERHEAD_TOKENS[usize::from(has_tools)],
                is_open_ended: STORED_INPUT.iter().any(|name| fields.has(name)),
                ..Self::default()
            },
            part: Part::default(),
            attached_bytes: 0,
            image_tokens: image_tokens.map_or(OTHER_IMAGE_TOKENS, |(_, tokens)| *tokens),
            largest_tool: tools
                .iter()
                .flatten()
                .map(|tool| tool.get().len() as u64)
                .max()
                .unwrap_or(0),
            is_stored: fields.word("store") != "false",
            keeps_reasoning: false,
            pdfs: pdf::Reader::default(),
        };
        let mut settings = 0u64;
        for member in &fields.members {
            let digest = reader.option(member).map_err(|error| error.to_string())?;
            if SETTINGS.contains(&member.name.as_str()) {
                settings = settings.wrapping_add(digest);
            }
        }
        let mut input = reader.input;
        input.turns.iter_mut().for_each(|turn| turn.has_reasoning &= !reader.keeps_reasoning);
        let previous: Option<String> =
            fields.get("previous_response_id")?.or(fields.get("thread/previous_message_id")?);
        input.previous = previous.map(digest);
        input.is_open_ended |= fields.get::<String>("resumption/token")?.is_some();
        let api = std::mem::discriminant(address.endpoint);
        let betas = header_text(headers, "anthropic-beta");
        input.scope = digest((address.destination, address.model, api, betas, has_tools, settings));
        Ok(input)
    }
}

impl Reader {
    /// Makes a part of the option's value, or of each of its items. Returns a digest of them all.
    fn option(&mut self, Member { written, name, value }: &Member<'_>) -> serde_json::Result<u64> {
        let is_conversation = CONVERSATIONS.contains(&name.as_str());
        let place = Place { key: name, depth: 0, is_content: is_conversation, media: None };
        let items = if value.get().starts_with('[') { json::items(value)? } else { vec![*value] };
        let mut whole = 0;
        for item in items {
            let digest = digest((written.get(), self.member(item, "", place)?));
            let text = item.get().len() as u64 - std::mem::take(&mut self.attached_bytes);
            let part = std::mem::take(&mut self.part);
            let parts =
                if is_conversation { &mut self.input.turns } else { &mut self.input.context };
            parts.push(Part { digest, tokens: part.tokens.saturating_add(text), ..part });
            whole = self::digest((whole, digest));
        }
        Ok(whole)
    }

    /// `holder` is the type of the value's object, or that object's key.
    fn member(
        &mut self,
        value: &RawValue,
        holder: &str,
        place: Place<'_>,
    ) -> serde_json::Result<u64> {
        if is_opaque(place.key, holder) {
            return Ok(digest(value.get()));
        }
        let is_off = ["null", "false", "\"disabled\""].contains(&value.get());
        if !is_off {
            self.note(place.key);
        }
        self.input.may_cache_long |=
            place.key == "ttl" && !["\"5m\"", "\"30m\""].contains(&value.get());
        self.keeps_reasoning |= holder.starts_with("clearthinking") && value.get() == "\"all\"";
        self.value(value, place)
    }

    /// Notes what a key or a type says of how the input is counted.
    fn note(&mut self, name: &str) {
        self.input.may_omit |= OMISSIONS.iter().any(|start| name.starts_with(start));
        self.part.has_reasoning |= REASONING.contains(&name);
    }

    fn value(&mut self, value: &RawValue, place: Place<'_>) -> serde_json::Result<u64> {
        let text = value.get();
        match text.as_bytes().first() {
            _ if place.depth > MAX_DEPTH => self.add(UNBOUNDED),
            Some(b'{') => return self.object(value, place),
            Some(b'[') => {
                let inside = Place { depth: place.depth + 1, ..place };
                let add = |list: u64, item| Ok(digest((list, self.value(item, inside)?)));
                return json::items(value)?.into_iter().try_fold(0, add);
            }
            // Claude Code writes a turn as one block of text while the turn is the last, and as a
            // string after that.
            Some(b'"') if place.key == "content" => {
                let block = [("\"type\"", "\"text\""), ("\"text\"", text)];
                let members = block.map(|(key, value)| digest((key, digest(value))));
                return Ok(digest((0u64, members[0].wrapping_add(members[1]))));
            }
            Some(b'"') if place.is_content => self.string(text, place),
            _ => {}
        }
        Ok(digest(text))
    }

    /// The digest does not depend on the order of the members, or on where the cache is marked.
    fn object(&mut self, object: &RawValue, place: Place<'_>) -> serde_json::Result<u64> {
        let members = json::members(object)?;
        let word = |name: &str| json::short_string(json::find(&members, name)?, 200);
        let kind = word("type").map(|kind| json::normalised(&kind));
        let holder = kind.as_deref().unwrap_or(place.key);
        self.note(holder);
        self.input.may_compact |= !place.is_content && holder.starts_with("compact");
        let is_whole = json::find(&members, "encryptedcontent").is_some();
        match holder {
            "toolreference" => self.add(self.largest_tool),
            "itemreference" => self.part.stored_items.push(digest(word("id").unwrap_or_default())),
            "reasoning" if self.is_stored && !is_whole => {
                self.part.stored_items.extend(word("id").map(digest))
            }
            // The Responses API takes an id alone for a reference.
            "input" if members.iter().all(|it| ["id", "type"].contains(&it.name.as_str())) => {
                self.part.stored_items.extend(word("id").map(digest));
            }
            "tools" | "function" | "custom" | "namespace" => {}
            _ if place.key == "tools" => self.add(BUILT_IN_TOOL_TOKENS),
            _ => {}
        }
        let format = word("mimetype").or_else(|| word("format")).unwrap_or_default();
        let media = media_of(holder, &format, place.media);
        let mut sum = 0u64;
        for Member { written, name, value } in &members {
            let is_within = ["file", "imageurl", "source"].contains(&name.as_str())
                || value.get().starts_with('"');
            let inside = Place {
                key: name,
                depth: place.depth + 1,
                is_content: place.is_content
                    && [CONTENT_KEYS, PAYLOADS, LOCATIONS]
                        .iter()
                        .any(|keys| keys.contains(&name.as_str())),
                media: media.filter(|_| is_within),
            };
            let member = self.member(value, holder, inside)?;
            if name != "cachecontrol" {
                sum = sum.wrapping_add(digest((written.get(), member)));
            }
        }
        Ok(sum)
    }

    fn string(&mut self, text: &str, Place { key, media, .. }: Place<'_>) {
        let is_location = LOCATIONS.contains(&key);
        let tokens = match media {
            _ if !is_location && !PAYLOADS.contains(&key) => return,
            _ if key == "imageurl" => self.image_tokens,
            Some(Media::Image) => self.image_tokens,
            // What an address holds can change from one request to the next.
            Some(_) if is_location && key != "fileid" => {
                self.input.is_open_ended = true;
                0
            }
            Some(Media::Document) if !is_location => self.pdfs.tokens(text).unwrap_or(UNBOUNDED),
            Some(_) => UNBOUNDED,
            None if key == "fileid" => UNBOUNDED,
            None => return,
        };
        self.attached_bytes += text.len() as u64;
        self.add(tokens);
    }

    fn add(&mut self, tokens: u64) {
        self.part.tokens = self.part.tokens.saturating_add(tokens).min(UNBOUNDED);
    }
}

/// What an object attaches, by its type or key, its stated format, and the object that it is in.
fn media_of(holder: &str, format: &str, outer: Option<Media>) -> Option<Media> {
    let is_text = format.starts_with("text/") || ["csv", "html", "md", "txt"].contains(&format);
    match holder {
        "image" | "imageurl" | "inputimage" | "computerscreenshot" => Some(Media::Image),
        "inlinedata" if format.starts_with("image/") => Some(Media::Image),
        "inlinedata" | "document" if is_text => None,
        // An image can have a file as its source.
        "file" if outer.is_some() => outer,
        "inlinedata" | "document" | "file" | "inputfile" => Some(Media::Document),
        "filedata" | "video" | "videourl" => Some(Media::Other),
        "text" | "content" => None,
        _ => outer,
    }
}
