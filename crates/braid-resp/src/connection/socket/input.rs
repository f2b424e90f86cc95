//! A connection's input buffer: the bytes that it has received but not yet executed.

use std::sync::Arc;

use crate::connection::memory::{ClientMemory, ClientReservation, ReservationPurpose};

const MIN_GROWTH_BYTES: usize = 16 << 10;
/// Limits each growth step of the buffer, so that the largest request fits in the budget.
const MAX_GROWTH_BYTES: usize = 8 << 20;
/// The buffer limit before `AUTH`, which fits the largest request allowed at that point.
const MAX_UNAUTHENTICATED_BYTES: usize = 256 << 10;

pub struct InputBuffer {
    pub(super) buffer: Vec<u8>,
    start: usize,
    /// The total number of bytes consumed since the connection opened.
    offset: u64,
    pub(super) reservation: ClientReservation,
    /// If false, the buffer grows only to `MAX_UNAUTHENTICATED_BYTES`, within the read-ahead limit.
    pub is_authenticated: bool,
}

impl InputBuffer {
    pub(super) fn new(memory: Arc<ClientMemory>) -> Self {
        Self {
            buffer: Vec::new(),
            start: 0,
            offset: 0,
            reservation: ClientReservation::new(memory),
            is_authenticated: false,
        }
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The total number of bytes received since the connection opened.
    pub(super) fn end_offset(&self) -> u64 {
        self.offset + self.as_bytes().len() as u64
    }

    pub fn consume(&mut self, byte_count: usize) {
        self.start += byte_count;
        self.offset += byte_count as u64;
        self.release_if_empty();
        // Reallocate, so that the input after a very large request does not retain its buffer.
        if self.start > MAX_GROWTH_BYTES.max(self.as_bytes().len()) {
            (self.buffer, self.start) = (self.as_bytes().to_vec(), 0);
            self.reservation.resize(self.buffer.len());
        }
    }

    pub(super) fn release_if_empty(&mut self) {
        if self.as_bytes().is_empty() {
            (self.buffer, self.start) = (Vec::new(), 0);
            self.reservation.resize(0);
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.buffer.len() == self.buffer.capacity()
    }

    /// Resizes the buffer to 1.5 times its unconsumed bytes, which amortizes copying and frees the
    /// consumed bytes. Returns false if the memory cannot be reserved.
    pub(super) fn try_grow(&mut self, purpose: ReservationPurpose) -> bool {
        let length = self.as_bytes().len();
        let capacity = length + (length / 2).clamp(MIN_GROWTH_BYTES, MAX_GROWTH_BYTES);
        let is_reserved = match self.is_authenticated {
            true => self.reservation.try_resize(capacity, purpose),
            false => {
                capacity <= MAX_UNAUTHENTICATED_BYTES
                    && self.reservation.try_resize(capacity, ReservationPurpose::ReadAhead)
            }
        };
        if is_reserved {
            self.buffer.drain(..std::mem::take(&mut self.start));
            self.buffer.reserve_exact(capacity - length);
            self.buffer.shrink_to(capacity);
        }
        is_reserved
    }
}
