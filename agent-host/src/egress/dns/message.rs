//! Reading a guest's query, and writing a response of bounded size.

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{RData, Record, RecordType},
};

pub const MAX_DATAGRAM: usize = 1232;
const MAX_OVER_TCP: usize = 16 << 10;
const TTL_SECONDS: u32 = 60;

/// The records of the name that was asked for, or why there are none.
pub type Answer = Result<Vec<RData>, ResponseCode>;

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

pub struct Question(Message);

impl Question {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Message::from_vec(bytes).ok().map(Self)
    }

    /// The name and the type of record. `None` for anything but a plain query with one question.
    pub fn subject(&self) -> Option<(String, RecordType)> {
        self.query().map(|query| (query.name().to_ascii(), query.query_type()))
    }

    /// An answer that is too long for UDP sends the guest on to TCP, and one too long for TCP fails.
    pub fn respond(&self, answer: Answer, transport: Transport) -> Option<Vec<u8>> {
        let response = self.response(answer);
        let limit = match transport {
            Transport::Udp => MAX_DATAGRAM.min(self.0.max_payload().into()),
            Transport::Tcp => MAX_OVER_TCP,
        };
        match (response.to_vec().ok().filter(|bytes| bytes.len() <= limit), transport) {
            (Some(bytes), _) => Some(bytes),
            (None, Transport::Udp) => response.truncate().to_vec().ok(),
            (None, Transport::Tcp) => self.response(Err(ResponseCode::ServFail)).to_vec().ok(),
        }
    }

    fn query(&self) -> Option<&Query> {
        match (self.0.metadata.message_type, self.0.metadata.op_code, &self.0.queries[..]) {
            (MessageType::Query, OpCode::Query, [query]) => Some(query),
            _ => None,
        }
    }

    fn response(&self, answer: Answer) -> Message {
        let mut response = Message::response(self.0.metadata.id, OpCode::Query);
        response.metadata.recursion_desired = self.0.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        let Some(query) = self.query() else {
            response.metadata.response_code = ResponseCode::Refused;
            return response;
        };
        response.add_query(query.clone());
        if self.0.edns.is_some() {
            let mut edns = Edns::new();
            edns.set_max_payload(MAX_DATAGRAM as u16);
            response.set_edns(edns);
        }
        let record = |data| Record::from_rdata(query.name().clone(), TTL_SECONDS, data);
        match answer {
            Ok(records) => _ = response.add_answers(records.into_iter().map(record)),
            Err(code) => response.metadata.response_code = code,
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::rdata::TXT;
    use proptest::prelude::*;

    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";

    fn texts(count: usize) -> Answer {
        Ok(vec![RData::TXT(TXT::try_from("x".repeat(200)).unwrap()); count])
    }

    #[test]
    fn a_long_answer_goes_over_tcp_and_an_endless_one_fails() {
        let respond = |count, transport| {
            let bytes = Question::parse(QUERY).unwrap().respond(texts(count), transport).unwrap();
            let Message { metadata, answers, .. } = Message::from_vec(&bytes).unwrap();
            (answers.len(), metadata.truncation, metadata.response_code)
        };
        assert_eq!(respond(2, Transport::Udp), (2, false, ResponseCode::NoError));
        assert_eq!(respond(3, Transport::Udp), (0, true, ResponseCode::NoError));
        assert_eq!(respond(50, Transport::Tcp), (50, false, ResponseCode::NoError));
        assert_eq!(respond(100, Transport::Tcp), (0, false, ResponseCode::ServFail));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_answer_to_a_damaged_query_is_small_and_well_formed(
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
            records in 0..5_usize,
        ) {
            let mut query = QUERY.to_vec();
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut query) = *byte);
            let response = Question::parse(&query).and_then(|it| it.respond(texts(records), Transport::Udp));
            prop_assert!(response.is_some() || !damage.is_empty());
            if let Some(response) = response {
                prop_assert!(response.len() <= 512 && response[..2] == query[..2]);
                prop_assert!(Message::from_vec(&response).is_ok());
            }
        }
    }
}
