//! `sink`.

use anyhow::Result;
use clap::Subcommand;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{SetSink, Sink},
    secret::SecretValue,
};

use super::audit::collector::headers_from_environment;

#[derive(Subcommand)]
pub enum SinkCommand {
    /// Send the whole trail and its signed heads to a collector, from the oldest event on
    #[command(
        after_help = "The headers in OTEL_EXPORTER_OTLP_HEADERS are stored with the sink, encrypted, and sent with each request."
    )]
    Set {
        /// The sink's name. A sink that exists carries on where it was
        name: Name,
        /// The collector's OTLP/HTTP port, as the server reaches it
        #[arg(long, value_name = "URL")]
        otlp: String,
    },
    /// List sinks
    Ls,
    /// Show how far a sink has come
    Show {
        /// The sink's name
        name: Name,
    },
    /// Remove a sink
    Rm {
        /// The sink's name
        name: Name,
    },
}

impl SinkCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let headings = ["NAME", "TO", "PENDING", "REJECTED", "LAST SENT", "ERROR"];
        let row = |sink: &Sink| {
            [
                sink.name.clone(),
                sink.destination.clone(),
                sink.pending.to_string(),
                sink.rejected.to_string(),
                sink.sent_at.map_or("never".to_owned(), output::local_time),
                sink.error.clone().unwrap_or_default(),
            ]
        };
        match self {
            Self::Set { name, otlp } => {
                let headers = headers_from_environment()
                    .into_iter()
                    .map(|(name, value)| (name, SecretValue::new(value)));
                let request = SetSink { otlp: SecretValue::new(otlp), headers: headers.collect() };
                format.one(&client.put(&["sinks", name.as_str()], &request).await?, headings, row)
            }
            Self::Ls => format.list(&client.all(&["sinks"], &()).await?, headings, row),
            Self::Show { name } => {
                format.one(&client.get(&["sinks", name.as_str()]).await?, headings, row)
            }
            Self::Rm { name } => client.delete(&["sinks", name.as_str()]).await,
        }
    }
}
