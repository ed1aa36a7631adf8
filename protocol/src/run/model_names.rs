//! The ways in which providers and gateways spell one model's name.

/// Gateways put one of these before a name with a `/`, and Bedrock does with a `.`.
const VENDORS: &[&str] = &[
    "anthropic",
    "azure",
    "bedrock",
    "gemini",
    "google",
    "models",
    "openai",
    "openrouter",
    "vertex_ai",
];
/// What a provider charges to keep a call within one region, as a factor.
pub const REGIONAL_FACTOR: f64 = 1.1;
/// The prefixes of Bedrock's inference profiles, each with its factor.
const REGIONS: &[(&str, f64)] = &[
    ("global", 1.0),
    ("apac", REGIONAL_FACTOR),
    ("au", REGIONAL_FACTOR),
    ("ca", REGIONAL_FACTOR),
    ("eu", REGIONAL_FACTOR),
    ("jp", REGIONAL_FACTOR),
    ("us", REGIONAL_FACTOR),
    ("us-gov", 1.2),
];
const MAX_SPELLINGS: usize = 10;

#[derive(Clone)]
pub struct Spelling {
    pub name: String,
    /// The surcharge of a region that this spelling no longer names.
    pub factor: f64,
}

/// The name as it is written, and then ever plainer spellings of the same model.
pub fn spellings(model: &str) -> impl Iterator<Item = Spelling> {
    let written = Spelling { name: model.trim().to_ascii_lowercase(), factor: 1.0 };
    std::iter::successors(Some(written), Spelling::simplify).take(MAX_SPELLINGS)
}

pub fn plainest(model: &str) -> Spelling {
    spellings(model).last().unwrap_or(Spelling { name: String::new(), factor: 1.0 })
}

impl Spelling {
    fn simplify(&self) -> Option<Self> {
        let name = self.name.as_str();
        if let Some(plainer) = without_suffix(name).or_else(|| without_vendor(name)) {
            return Some(Self { name: plainer.to_owned(), factor: self.factor });
        }
        let (first, rest) = name.split_once('.')?;
        if let Some((_, factor)) = REGIONS.iter().find(|(region, _)| *region == first) {
            return Some(Self { name: rest.to_owned(), factor: *factor });
        }
        // OpenRouter writes Claude's versions with a dot.
        let dashed = Self { name: name.replace('.', "-"), factor: self.factor };
        name.starts_with("claude-").then_some(dashed)
    }
}

/// Takes off a date or a revision. Any other ending, such as `-pro`, is another model.
fn without_suffix(name: &str) -> Option<&str> {
    let is_date = |text: &str| {
        text.starts_with("20")
            && text.len() >= 8
            && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit())
    };
    let date = name.match_indices(['-', '@']).find(|(at, _)| is_date(&name[at + 1..]));
    let revisions = ["-v1:0", "-v2:0", "-v1", "-latest", "@default"];
    let unrevised = || revisions.iter().find_map(|revision| name.strip_suffix(revision));
    date.map(|(at, _)| &name[..at]).or_else(unrevised)
}

fn without_vendor(name: &str) -> Option<&str> {
    let (first, rest) = name.split_once(['/', '.'])?;
    let is_arn = first.starts_with("arn:")
        && [":inference-profile", ":foundation-model"].iter().any(|kind| first.ends_with(kind));
    (is_arn || VENDORS.contains(&first)).then_some(rest)
}
