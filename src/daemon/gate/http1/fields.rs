//! The header fields that concern one connection, and so are not passed on (RFC 9110, 7.6.1).

use std::mem::MaybeUninit;

use httparse::Header;

/// The most fields in a head, or in the trailers.
pub const MAX_FIELDS: usize = 256;

pub fn field_slots<'a>() -> [MaybeUninit<Header<'a>>; MAX_FIELDS] {
    [const { MaybeUninit::uninit() }; MAX_FIELDS]
}

/// What is wrong with a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

/// The fields that a gate acts on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Authorization,
    Connection,
    ContentLength,
    ContentType,
    Date,
    /// Where WebDAV's COPY and MOVE put a resource.
    Destination,
    Expect,
    Host,
    Location,
    MaxForwards,
    OtherHopByHop,
    /// It marks the answers that a gate makes itself.
    OwnError,
    /// Some frameworks take the path from these, in place of the request's own.
    PathOverride,
    RetryAfter,
    SetCookie,
    Te,
    TransferEncoding,
    Upgrade,
    Other,
}

impl Field {
    pub fn of(name: &str) -> Self {
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        match name.len() {
            2 if is("te") => Self::Te,
            4 if is("host") => Self::Host,
            4 if is("date") => Self::Date,
            6 if is("expect") => Self::Expect,
            7 if is("upgrade") => Self::Upgrade,
            8 if is("location") => Self::Location,
            10 if is("connection") => Self::Connection,
            10 if is("keep-alive") => Self::OtherHopByHop,
            10 if is("set-cookie") => Self::SetCookie,
            11 if is("destination") => Self::Destination,
            11 if is("retry-after") => Self::RetryAfter,
            12 if is("content-type") => Self::ContentType,
            12 if is("max-forwards") => Self::MaxForwards,
            13 if is("hotpool-error") => Self::OwnError,
            13 if is("authorization") => Self::Authorization,
            13 if is_same_name(name, "x-rewrite-url") => Self::PathOverride,
            14 if is("content-length") => Self::ContentLength,
            14 if is_same_name(name, "x-original-url") => Self::PathOverride,
            16 if is("content-location") => Self::Location,
            16 if is("proxy-connection") => Self::OtherHopByHop,
            17 if is("transfer-encoding") => Self::TransferEncoding,
            18 if is("proxy-authenticate") => Self::OtherHopByHop,
            19 if is("proxy-authorization") => Self::OtherHopByHop,
            _ => Self::Other,
        }
    }

    fn is_hop_by_hop(self) -> bool {
        use Field::{Connection, OtherHopByHop, Te, TransferEncoding, Upgrade};
        matches!(self, Connection | OtherHopByHop | Te | TransferEncoding | Upgrade)
    }
}

/// CGI and its heirs read `x_api_key` as `x-api-key`.
pub fn is_same_name(one: &str, other: &str) -> bool {
    let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    one.len() == other.len() && one.bytes().map(plain).eq(other.bytes().map(plain))
}

/// The elements of a list such as `close, te`.
pub fn elements(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// What a head says about its own connection.
#[derive(Default)]
pub struct Hop {
    pub length: Option<u64>,
    pub chunked: bool,
    pub keep_alive: bool,
    pub upgrade: bool,
    /// Whether `Connection` names fields that would otherwise be passed on.
    names_others: bool,
}

impl Hop {
    /// `version` is the minor one. A message whose length could be read in two ways is refused.
    pub fn read(fields: &[Header<'_>], version: u8) -> Result<Self, Malformed> {
        let (mut hop, mut close) = (Self { keep_alive: version > 0, ..Self::default() }, false);
        for Header { name, value } in fields {
            match Field::of(name) {
                Field::ContentLength => {
                    let digits = str::from_utf8(value).ok().filter(|text| !text.starts_with('+'));
                    let length = digits.and_then(|digits| digits.parse().ok());
                    if length.is_none() || hop.length.is_some_and(|other| Some(other) != length) {
                        return Err(Malformed("its Content-Length is not one number"));
                    }
                    hop.length = length;
                }
                Field::TransferEncoding => {
                    if hop.chunked || version == 0 || !value.eq_ignore_ascii_case(b"chunked") {
                        return Err(Malformed("its Transfer-Encoding is not HTTP/1.1's chunked"));
                    }
                    hop.chunked = true;
                }
                Field::Connection => elements(value).for_each(|option| match option {
                    _ if option.eq_ignore_ascii_case(b"keep-alive") => hop.keep_alive = true,
                    _ if option.eq_ignore_ascii_case(b"close") => close = true,
                    _ if option.eq_ignore_ascii_case(b"upgrade") => hop.upgrade = version > 0,
                    _ => hop.names_others = true,
                }),
                _ => {}
            }
        }
        if hop.chunked && hop.length.is_some() {
            return Err(Malformed("it has both Content-Length and Transfer-Encoding"));
        }
        hop.keep_alive &= !close;
        Ok(hop)
    }

    /// The fields that are meant for the far end. `Content-Length` is among them once, whatever
    /// `Connection` says, since the body goes on as it came.
    pub fn end_to_end<'a>(
        &self,
        fields: &'a [Header<'a>],
    ) -> impl Iterator<Item = (Field, &'a Header<'a>)> {
        let options = fields.iter().filter(|field| Field::of(field.name) == Field::Connection);
        let mut named = Vec::new();
        if self.names_others {
            named.extend(options.flat_map(|field| elements(field.value)));
        }
        let mut has_length = false;
        fields.iter().map(|field| (Field::of(field.name), field)).filter(move |(kind, field)| {
            let is_named = |option: &&[u8]| option.eq_ignore_ascii_case(field.name.as_bytes());
            match kind {
                Field::ContentLength => !std::mem::replace(&mut has_length, true),
                _ => !kind.is_hop_by_hop() && !named.iter().any(is_named),
            }
        })
    }
}
