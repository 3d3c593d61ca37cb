//! Checks the quotes of a CSV or TSV file.
//!
//! The `csv` crate never fails on a quote. One that is opened by mistake silently takes the rows that
//! follow into its value, up to the next quote or the end of the file.

#[derive(Clone, Copy)]
enum State {
    StartOfValue,
    Unquoted,
    Quoted,
    /// After a quote within a quoted value, which either closes it or is the first of two.
    AfterQuote,
}

pub(super) struct QuoteCheck {
    delimiter: u8,
    state: State,
    line: u64,
    /// The line of the last opening quote.
    opened_on: u64,
}

impl QuoteCheck {
    pub(super) fn new(delimiter: u8) -> Self {
        Self {
            delimiter,
            state: State::StartOfValue,
            line: 1,
            opened_on: 1,
        }
    }

    /// Takes the next bytes of the file. The error is the line of a quote that is not properly closed.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<(), u64> {
        for &byte in bytes {
            let ends_value = byte == self.delimiter || byte == b'\n' || byte == b'\r';
            self.state = match (self.state, byte) {
                (State::StartOfValue, b'"') => {
                    self.opened_on = self.line;
                    State::Quoted
                }
                (State::Quoted, b'"') => State::AfterQuote,
                (State::Quoted, _) | (State::AfterQuote, b'"') => State::Quoted,
                _ if ends_value => State::StartOfValue,
                (State::AfterQuote, _) => return Err(self.opened_on),
                _ => State::Unquoted,
            };
            self.line += u64::from(byte == b'\n');
        }
        Ok(())
    }

    /// Checks the end of the file.
    pub(super) fn finish(&self) -> Result<(), u64> {
        match self.state {
            State::Quoted => Err(self.opened_on),
            _ => Ok(()),
        }
    }
}
