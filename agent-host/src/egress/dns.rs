//! The resolver that every query reaches, whichever server the guest named. The resolver forwards
//! nothing, so no data can leave inside a name.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use hickory_proto::{
    op::{Message, MessageType, OpCode, ResponseCode},
    rr::{RData, Record, RecordType},
};
use paddock_protocol::{
    event::{Detail, Dns},
    policy::{Destination, Hostname, Verdict},
    text::printable,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};

use super::{session::Session, sockets::accept};
use crate::lock;

const MAX_QUERY: usize = 1232;
const TTL_SECONDS: u32 = 60;
const MAX_TCP_CLIENTS: usize = 32;
const TCP_IDLE: Duration = Duration::from_secs(10);

pub(super) async fn serve_udp(session: Arc<Session>, socket: UdpSocket) {
    let mut query = vec![0; MAX_QUERY];
    loop {
        session.admit_events(1).await;
        if let Ok((length, guest)) = socket.recv_from(&mut query).await
            && let Some(answer) = answer(&session, &query[..length])
        {
            let _ = socket.send_to(&answer, guest).await;
        }
    }
}

pub(super) async fn serve_tcp(session: Arc<Session>, listener: TcpListener) {
    let permits = Arc::new(Semaphore::new(MAX_TCP_CLIENTS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let mut stream = accept(&listener).await;
        let session_handle = session.clone();
        session.spawn(async move {
            while let Ok(Ok(())) = timeout(TCP_IDLE, answer_on(&session_handle, &mut stream)).await
            {
            }
            drop(permit);
        });
    }
}

async fn answer_on(session: &Session, stream: &mut TcpStream) -> Result<()> {
    let length = usize::from(stream.read_u16().await?);
    let mut query = vec![0; if length > MAX_QUERY { 0 } else { length }];
    stream.read_exact(&mut query).await?;
    session.admit_events(1).await;
    let answer = answer(session, &query).context("not a query")?;
    Ok(stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).await?)
}

/// Even a denied name gets an address, so that the proxy can tell the guest the reason.
fn answer(session: &Session, query: &[u8]) -> Option<Vec<u8>> {
    let mut event = Dns {
        destination: String::new(),
        query: "malformed".to_owned(),
        verdict: Verdict::Denied,
        rule: None,
    };
    let response = respond(query, |text, kind| {
        event.destination = printable(text.trim_end_matches('.'));
        event.query = kind.to_string();
        let name: Hostname = text.parse().ok()?;
        let rules = session.rules();
        let decision = rules.spec.policy.decide(&Destination::Name(name.clone()), None);
        event.destination = name.to_string();
        (event.verdict, event.rule) = decision.summary();
        Some(lock(&session.names).address_for(&name))
    });
    session.record(Detail::Dns(event));
    response
}

pub fn respond(
    query: &[u8],
    look_up: impl FnOnce(&str, RecordType) -> Option<std::net::Ipv4Addr>,
) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    let mut response = Message::response(query.metadata.id, OpCode::Query);
    response.metadata.recursion_desired = query.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    let header = (query.metadata.message_type, query.metadata.op_code);
    let ((MessageType::Query, OpCode::Query), [question]) = (header, &query.queries[..]) else {
        response.metadata.response_code = ResponseCode::Refused;
        return response.to_vec().ok();
    };
    response.add_query(question.clone());
    match (look_up(&question.name().to_ascii(), question.query_type()), question.query_type()) {
        (None, _) => response.metadata.response_code = ResponseCode::NXDomain,
        (Some(address), RecordType::A) => {
            let data = RData::A(address.into());
            response.add_answer(Record::from_rdata(question.name().clone(), TTL_SECONDS, data));
        }
        // The name exists and has no record of this type, which sends clients on to `A`.
        (Some(_), _) => {}
    }
    response.to_vec().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_answer_to_a_damaged_query_is_small_and_well_formed(
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        ) {
            let mut query = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01".to_vec();
            damage.iter().for_each(|(permit, byte)| *permit.get_mut(&mut query) = *byte);
            let response = respond(&query, |_, _| Some([198, 18, 0, 1].into()));
            prop_assert!(response.is_some() || !damage.is_empty());
            if let Some(response) = response {
                prop_assert!(response.len() <= 512 && response[..2] == query[..2]);
                prop_assert!(Message::from_vec(&response).is_ok());
            }
        }
    }
}
