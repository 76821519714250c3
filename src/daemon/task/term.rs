//! The texts by which a task can be found.

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Term<'a> {
    Label(&'a str),
    Key(&'a str),
    /// The name of the token that it was submitted with.
    Caller(&'a str),
    /// A `unique` name, which is one caller's own. The owner is the empty caller.
    Unique {
        caller: &'a str,
        name: &'a str,
    },
}

impl<'a> Term<'a> {
    pub fn text(self) -> &'a str {
        let (Self::Label(text)
        | Self::Key(text)
        | Self::Caller(text)
        | Self::Unique { name: text, .. }) = self;
        text
    }

    /// As an index stores it.
    pub fn stored(self) -> String {
        let kind = match self {
            Self::Label(_) => "l:",
            Self::Key(_) => "k:",
            Self::Caller(_) => "c:",
            // No token's name has a slash.
            Self::Unique { caller, name } => return format!("u:{caller}/{name}"),
        };
        [kind, self.text()].concat()
    }
}
