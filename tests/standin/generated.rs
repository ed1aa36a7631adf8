//! Clients that the usual generators make from the API's description, with their defaults.

use std::path::Path;

use paddock_tests::{TOOLS, Testbed};

const FETCH: &str = r#"curl -sSf "$PADDOCK_URL/v1/openapi.json" -o openapi.json"#;

#[test]
fn a_generated_python_client_type_checks_and_does_a_whole_job() {
    let bed = Testbed::shared();
    let python = Testbed::python("clients");
    let programs = Path::new(&python).parent().unwrap().display();
    bed.run(&format!(
        "{FETCH}; export PATH={programs}:$PATH
         openapi-python-client generate --path openapi.json --fail-on-warning
         cp {TOOLS}/generated/job.py paddock-client; cd paddock-client
         mypy --strict job.py paddock_client; python job.py"
    ))
    .ok();
}

#[test]
fn a_generated_typescript_client_type_checks_and_does_a_whole_job() {
    let bed = Testbed::shared();
    bed.run(&format!(
        "{FETCH}; export PATH={TOOLS}/generated/node_modules/.bin:$PATH
         ln -s {TOOLS}/generated/node_modules .; cp {TOOLS}/generated/job.mts .
         openapi-typescript openapi.json -o schema.d.ts
         tsc --strict --module nodenext --target es2022 job.mts; node job.mjs"
    ))
    .ok();
}
