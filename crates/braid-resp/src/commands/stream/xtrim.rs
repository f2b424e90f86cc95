//! Parses `XTRIM`, and the trimming options that `XADD` shares.

use braid_protocol::CommandError;
use braid_protocol::command::{Precision, References, StreamOp, Threshold, Trim};

use super::ids;
use super::xdel::parse_reference_policy;
use crate::commands::{Call, ParseResult};
use crate::error;

pub fn xtrim(call: &mut Call<'_>) -> ParseResult {
    let (build_command, mut trim) = (call.take_stream(), TrimOptions::default());
    while trim.parse_option(call)? {}
    call.expect_end()?;
    Ok(build_command(StreamOp::Trim(trim.into_trim(true)?.ok_or_else(error::build_syntax_error)?)))
}

#[derive(Default)]
pub(super) struct TrimOptions {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<u64>,
    references: Option<References>,
}

impl TrimOptions {
    /// Consumes the next option if it is a trimming option. Returns whether it was.
    pub(super) fn parse_option(&mut self, call: &mut Call<'_>) -> Result<bool, CommandError> {
        let is_maxlen = call.take_option("maxlen", 1);
        if is_maxlen || call.take_option("minid", 1) {
            if self.threshold.is_some() {
                return Err(CommandError::from_message(
                    "syntax error, MAXLEN and MINID options at the same time are not compatible",
                ));
            }
            self.is_approximate = !call.take_option("=", 1) && call.take_option("~", 1);
            self.threshold = Some(if is_maxlen {
                Threshold::MaxLen(call.take_unsigned("The MAXLEN argument must be >= 0.")?)
            } else {
                Threshold::MinId(ids::parse_exact(call.take())?)
            });
        } else if call.take_option("limit", 1) {
            self.limit = Some(call.take_unsigned("The LIMIT argument must be >= 0.")?);
        } else {
            return Ok(parse_reference_policy(call, &mut self.references));
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn into_trim(self, is_required: bool) -> Result<Option<Trim>, CommandError> {
        let message = match (self.threshold, self.limit) {
            (None, Some(1..)) => "LIMIT cannot be used without specifying a trimming strategy",
            (None, _) if is_required => "XTRIM must be called with a trimming strategy",
            (_, Some(_)) if !self.is_approximate => {
                "LIMIT cannot be used without the special ~ option"
            }
            (threshold, limit) => {
                let precision = if self.is_approximate {
                    Precision::Blocks { limit }
                } else {
                    Precision::Exact
                };
                let references = self.references.unwrap_or_default();
                return Ok(threshold.map(|threshold| Trim { threshold, precision, references }));
            }
        };
        Err(CommandError::from_message(format!("syntax error, {message}")))
    }
}
