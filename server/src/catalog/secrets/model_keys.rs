//! The built-in secrets of models' providers.

use paddock_protocol::{
    api::Secret,
    secret::{Place, SecretValue},
};

use crate::platform::clock;

/// Gemini CLI reads the first variable, and OpenCode the second.
const GEMINI_VARIABLES: [&str; 2] = ["GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"];
/// A rule cannot have a wildcard in the middle of a name.
const BEDROCK_REGIONS: &str = "us-east-1 us-east-2 us-west-1 us-west-2 ca-central-1 sa-east-1 \
    eu-central-1 eu-central-2 eu-north-1 eu-south-1 eu-south-2 eu-west-1 eu-west-2 eu-west-3 \
    ap-northeast-1 ap-northeast-2 ap-northeast-3 ap-south-1 ap-southeast-1 ap-southeast-2";

pub fn is_built_in(name: &str) -> bool {
    built_in(name, &SecretValue::new(String::new())).is_some()
}

/// How a built-in secret with this value is declared.
pub fn built_in(name: &str, value: &SecretValue) -> Option<Secret> {
    let header = |name: &str| Place::Header(name.to_owned());
    let only = |destination: &str| vec![destination.to_owned()];
    let bedrock = || {
        let runtime = |region| format!("bedrock-runtime.{region}.amazonaws.com");
        BEDROCK_REGIONS.split(' ').map(runtime).collect()
    };
    let (to, place, env): (Vec<String>, Place, &[&str]) = match name {
        "anthropic" => (only("api.anthropic.com"), header("x-api-key"), &["ANTHROPIC_API_KEY"]),
        "openai" => {
            (only("api.openai.com"), header("authorization"), &["OPENAI_API_KEY", "CODEX_API_KEY"])
        }
        "gemini" => {
            (only("generativelanguage.googleapis.com"), header("x-goog-api-key"), &GEMINI_VARIABLES)
        }
        "openrouter" => (only("openrouter.ai"), header("authorization"), &["OPENROUTER_API_KEY"]),
        // Anyone can have a name under `openai.azure.com`, so a person must say which is theirs.
        "azure-openai" => {
            (Vec::new(), header("api-key"), &["AZURE_OPENAI_API_KEY", "AZURE_API_KEY"])
        }
        "bedrock" if value.aws_parts().is_some() => {
            (bedrock(), Place::Aws, &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
        }
        "bedrock" => (bedrock(), header("authorization"), &["AWS_BEARER_TOKEN_BEDROCK"]),
        _ => return None,
    };
    Some(Secret {
        name: name.to_owned(),
        to: to.iter().filter_map(|rule| rule.parse().ok()).collect(),
        env: env.iter().map(ToString::to_string).collect(),
        place,
        updated_at: clock::now(),
        creator: String::new(),
        personal: false,
        grantors: None,
        issuer: None,
        renewal_error: None,
    })
}

/// What a secret is unless its request says otherwise. Bedrock has two kinds of key, and one kind
/// may replace the other.
pub fn usual(name: &str, value: &SecretValue, old: Option<Secret>) -> Option<Secret> {
    let is_signed = |secret: &Secret| secret.place == Place::Aws;
    match (old, built_in(name, value)) {
        (Some(old), Some(new)) if name == "bedrock" && is_signed(&old) != is_signed(&new) => {
            Some(Secret { to: old.to, ..new })
        }
        (old, new) => old.or(new),
    }
}

/// Release 0.1.0 stored the `gemini` secret without OpenCode's variable. The secret gains that
/// variable, unless another of the team's secrets has it.
pub fn add_newer_variables(mut secrets: Vec<&mut Secret>) {
    let [older, newer] = GEMINI_VARIABLES;
    if secrets.iter().flat_map(|secret| &secret.env).any(|variable| variable == newer) {
        return;
    }
    if let Some(gemini) = secrets.iter_mut().find(|it| it.name == "gemini" && it.env == [older]) {
        gemini.env.push(newer.to_owned());
    }
}
