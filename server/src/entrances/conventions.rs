//! Adds to the OpenAPI description what holds for every route, so that no handler has to repeat it.
//! Validators and client generators depend on each of these.

use axum::http::StatusCode;
use paddock_protocol::event::Detail;
use utoipa::openapi::{
    Array, Components, Content, Discriminator, KnownFormat, ObjectBuilder, OneOfBuilder, OpenApi,
    Ref, RefOr, Required, Response, ResponseBuilder, Schema, SchemaFormat, Type,
    path::Operation,
    security::{Http, HttpAuthScheme, SecurityScheme},
};

const BYTES: &str = "application/octet-stream";

pub fn describe(description: &mut OpenApi) {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = description.components.get_or_insert_default();
    components.add_security_scheme("bearer", bearer);
    name_each_kind_of_event(components);
    name_the_items_of_pages(components);
    components.schemas.values_mut().for_each(drop_defaults);
    for path in description.paths.paths.values_mut() {
        [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete]
            .into_iter()
            .flatten()
            .for_each(complete);
    }
}

/// The derived schema of an event is common fields *and* one of several details, which generators
/// cannot make a type of. They can make one of a union of whole events.
fn name_each_kind_of_event(components: &mut Components) {
    let schemas = &mut components.schemas;
    let (Some(RefOr::T(Schema::AllOf(mut event))), Some(RefOr::T(Schema::OneOf(details)))) =
        (schemas.remove("Event"), schemas.remove("Detail"))
    else {
        unreachable!("an event is a struct with a flattened enum");
    };
    schemas.extend(event.items.pop().map(|common| ("Event_common".to_owned(), common)));
    let mut union = OneOfBuilder::new();
    let mut discriminator = Discriminator::new("kind");
    for (kind, detail) in Detail::KINDS.iter().zip(details.items) {
        let RefOr::T(Schema::AllOf(mut whole)) = detail else {
            unreachable!("a detail is a struct with a tag");
        };
        whole.items.insert(0, Ref::from_schema_name("Event_common").into());
        let name = format!("Event_{kind}");
        let reference = Ref::from_schema_name(&name);
        discriminator.mapping.insert((*kind).to_owned(), reference.ref_location.clone());
        union = union.item(reference);
        schemas.insert(name, Schema::AllOf(whole).into());
    }
    schemas.insert("Event".to_owned(), union.discriminator(Some(discriminator)).into());
}

/// The derived schema of a page holds a copy of its item's, which would become a second type.
fn name_the_items_of_pages(components: &mut Components) {
    let names: Vec<String> = components.schemas.keys().cloned().collect();
    for item in names {
        if let Some(RefOr::T(Schema::Object(page))) =
            components.schemas.get_mut(&format!("Page_{item}"))
        {
            page.properties
                .insert("items".to_owned(), Array::new(Ref::from_schema_name(item)).into());
        }
    }
}

/// openapi-typescript takes a field with a default to be always there, and so would make a request
/// spell out every field.
fn drop_defaults(schema: &mut RefOr<Schema>) {
    let (default, parts) = match schema {
        RefOr::Ref(it) => (&mut it.default, Vec::new()),
        RefOr::T(Schema::Array(it)) => (&mut it.default, Vec::new()),
        RefOr::T(Schema::Object(it)) => (&mut it.default, it.properties.values_mut().collect()),
        RefOr::T(Schema::OneOf(it)) => (&mut it.default, it.items.iter_mut().collect()),
        RefOr::T(Schema::AllOf(it)) => (&mut it.default, it.items.iter_mut().collect()),
        RefOr::T(_) => return,
    };
    *default = None;
    parts.into_iter().for_each(drop_defaults);
}

fn complete(operation: &mut Operation) {
    if let Some(RefOr::T(body)) = &mut operation.request_body
        && body.content.keys().any(|media_type| is_file(media_type))
    {
        // A route that takes a file does not look at the file's media type.
        body.content = [(BYTES.to_owned(), bytes().into())].into();
        body.required = Some(Required::True);
    }
    let responses = &mut operation.responses.responses;
    for (status, response) in responses.iter_mut() {
        if let RefOr::T(response) = response {
            complete_response(status, response);
        }
    }
    responses.entry("default".to_owned()).or_insert_with(|| problem().into());
}

fn complete_response(status: &str, response: &mut Response) {
    if response.description.is_empty() {
        let reason = status.parse().ok().and_then(|it: StatusCode| it.canonical_reason());
        response.description = format!("{}.", reason.unwrap_or("The answer"));
    }
    // A generator that knows none of a response's media types reads the response as an error.
    if response.content.keys().any(|media_type| is_file(media_type)) {
        response.content.insert(BYTES.to_owned(), bytes().into());
    }
}

/// Whether generated clients must take a body of this media type as plain bytes.
fn is_file(media_type: &str) -> bool {
    !media_type.ends_with("/json") && !media_type.starts_with("text/")
}

fn bytes() -> Content {
    let binary = SchemaFormat::KnownFormat(KnownFormat::Binary);
    Content::new(Some(ObjectBuilder::new().schema_type(Type::String).format(Some(binary))))
}

fn problem() -> Response {
    ResponseBuilder::new()
        .description("An error. What the caller may not see is 404.")
        .content("application/problem+json", Content::new(Some(Ref::from_schema_name("Problem"))))
        .build()
}
