//! Passes a body on as its bytes come, and finds its end. It does no I/O.

use httparse::Status;

use super::buffer::Output;
use super::fields::{Field, MAX_FIELDS, Malformed};

/// The longest line before a chunk, and the most bytes of trailers.
const MAX_FRAMING: usize = 8 * 1024;

/// How the end of a body is marked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Bytes(u64),
    BytesUntilClose,
    ChunkSize,
    ChunkBytes(u64),
    ChunkEnd,
    Trailers,
    Nothing,
}

pub struct Body {
    next: Next,
    /// Whether it goes out in chunks.
    chunks: bool,
    keeps_trailers: bool,
}

impl Body {
    /// With `chunks`, a body of unknown length goes out in chunks, and otherwise bare.
    pub fn new(framing: Framing, chunks: bool) -> Self {
        let (next, chunks) = match framing {
            Framing::Length(0) => (Next::Nothing, false),
            Framing::Length(length) => (Next::Bytes(length), false),
            Framing::Chunked => (Next::ChunkSize, chunks),
            Framing::UntilClose => (Next::BytesUntilClose, chunks),
        };
        Self { next, chunks, keeps_trailers: true }
    }

    pub fn keeping_trailers(self, keeps_trailers: bool) -> Self {
        Self { keeps_trailers, ..self }
    }

    pub fn has_ended(&self) -> bool {
        self.next == Next::Nothing
    }

    /// Passes on as much of `input` as belongs to the body, and says how many bytes that took.
    pub fn pass(&mut self, input: &[u8], output: &mut Output) -> Result<usize, Malformed> {
        let mut taken = 0;
        while taken < input.len() && !self.has_ended() {
            match self.step(&input[taken..], output)? {
                Status::Complete(count) => taken += count,
                Status::Partial if input.len() - taken < MAX_FRAMING => break,
                Status::Partial => return Err(Malformed("a chunk's line or trailers pass 8 KiB")),
            }
        }
        Ok(taken)
    }

    /// Takes in that the sender has closed its connection.
    pub fn close(&mut self, output: &mut Output) -> Result<(), Malformed> {
        if self.next != Next::BytesUntilClose {
            return Err(Malformed("the connection closed before the end of the body"));
        }
        self.end(&[], output);
        Ok(())
    }

    fn step(&mut self, input: &[u8], output: &mut Output) -> Result<Status<usize>, Malformed> {
        const BAD_CHUNK: Malformed = Malformed("a chunk of its body is malformed");
        let framing = &input[..input.len().min(MAX_FRAMING)];
        let (next, taken) = match self.next {
            Next::Bytes(left) => match self.data(input, left, output) {
                (taken, 0) => (Next::Nothing, taken),
                (taken, left) => (Next::Bytes(left), taken),
            },
            Next::ChunkBytes(left) => match self.data(input, left, output) {
                (taken, 0) => (Next::ChunkEnd, taken),
                (taken, left) => (Next::ChunkBytes(left), taken),
            },
            Next::BytesUntilClose => (self.next, self.data(input, u64::MAX, output).0),
            // httparse reads a line with no digit as the last chunk.
            Next::ChunkSize if !input[0].is_ascii_hexdigit() => return Err(BAD_CHUNK),
            Next::ChunkSize => match httparse::parse_chunk_size(framing).map_err(|_| BAD_CHUNK)? {
                Status::Complete((taken, 0)) => (Next::Trailers, taken),
                Status::Complete((taken, size)) => (Next::ChunkBytes(size), taken),
                Status::Partial => return Ok(Status::Partial),
            },
            Next::ChunkEnd if input == b"\r" => return Ok(Status::Partial),
            Next::ChunkEnd if input.starts_with(b"\r\n") => (Next::ChunkSize, 2),
            Next::ChunkEnd => return Err(BAD_CHUNK),
            Next::Trailers if input.starts_with(b"\r\n") => {
                self.end(&[], output);
                (Next::Nothing, 2)
            }
            Next::Trailers => return self.trailers(framing, output),
            Next::Nothing => (Next::Nothing, 0),
        };
        self.next = next;
        Ok(Status::Complete(taken))
    }

    /// Passes on up to `left` bytes. It gives their number, and how many are left after them.
    fn data(&self, input: &[u8], left: u64, output: &mut Output) -> (usize, u64) {
        let data = &input[..left.min(input.len() as u64) as usize];
        if self.chunks {
            output.format(format_args!("{:x}\r\n", data.len()));
            output.put(&[data, b"\r\n"]);
        } else {
            output.put(&[data]);
        }
        (data.len(), left - data.len() as u64)
    }

    #[cold]
    fn trailers(&mut self, input: &[u8], output: &mut Output) -> Result<Status<usize>, Malformed> {
        let mut fields = [httparse::EMPTY_HEADER; MAX_FIELDS];
        let parsed = httparse::parse_headers(input, &mut fields);
        let parsed = parsed.map_err(|_| Malformed("its trailers are malformed"))?;
        let Status::Complete((taken, fields)) = parsed else { return Ok(Status::Partial) };
        self.end(if self.keeps_trailers { fields } else { &[] }, output);
        Ok(Status::Complete(taken))
    }

    fn end(&mut self, trailers: &[httparse::Header<'_>], output: &mut Output) {
        self.next = Next::Nothing;
        if self.chunks {
            output.put(&[b"0\r\n"]);
            // No field that a gate acts on is allowed in trailers.
            for field in trailers.iter().filter(|field| Field::of(field.name) == Field::Other) {
                output.field(field.name, field.value);
            }
            output.put(&[b"\r\n"]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What comes out and what is left over, if `wire` arrives in pieces of random sizes.
    fn relay(wire: &[u8], chunks: bool, seed: u64) -> Result<(Vec<u8>, Vec<u8>), Malformed> {
        let (mut body, mut output) = (Body::new(Framing::Chunked, chunks), Output::default());
        let (mut taken, mut arrived, mut random) = (0, 0, fastrand::Rng::with_seed(seed));
        while !body.has_ended() {
            if arrived == wire.len() {
                body.close(&mut output)?;
            }
            arrived = wire.len().min(arrived + random.usize(1..40));
            taken += body.pass(&wire[taken..arrived], &mut output)?;
        }
        Ok((output.bytes().into(), wire[taken..].into()))
    }

    #[test]
    fn chunks_give_the_same_bytes_and_end_however_they_are_split() {
        for seed in 0..500 {
            let (mut random, mut wire, mut data) = (fastrand::Rng::with_seed(seed), vec![], vec![]);
            for _ in 0..random.usize(..6) {
                let bytes = (0..random.usize(1..90)).map(|_| b"0\r\na"[random.usize(..4)]);
                let (bytes, extension) = (Vec::from_iter(bytes), ["", ";a=b"][random.usize(..2)]);
                wire.extend(format!("{:03X}{extension}\r\n", bytes.len()).bytes());
                wire.extend(bytes.iter().chain(b"\r\n"));
                data.extend(bytes);
            }
            wire.extend(b"0\r\nSum: 7\r\nContent-Length: 1\r\n\r\nGET /");
            let (again, rest) = relay(&wire, true, seed).unwrap();
            assert!(again.ends_with(b"0\r\nSum: 7\r\n\r\n") && rest == b"GET /", "seed {seed}");
            assert_eq!(relay(&again, false, seed + 1), Ok((data, vec![])), "seed {seed}");
        }
    }

    #[test]
    fn a_body_that_is_malformed_or_cut_short_never_ends_well() {
        let endless = format!("1;{}\r\na\r\n0\r\n\r\n", "x".repeat(MAX_FRAMING));
        for wire in [
            "\r\n\r\n",
            "-1\r\na\r\n0\r\n\r\n",
            "0x1\r\na\r\n0\r\n\r\n",
            "1\na\r\n0\r\n\r\n",
            "1\r\nab\r\n0\r\n\r\n",
            "10000000000000001\r\na\r\n0\r\n\r\n",
            "0\r\nGET / HTTP/1.1\r\n\r\n",
            "1\r\na\r\n",
            &endless,
        ] {
            assert!(relay(wire.as_bytes(), true, 1).is_err(), "{wire:.40?}");
        }
    }
}
