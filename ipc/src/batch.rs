//! Gathers small items into one message, since each message costs a wake-up.

const BATCH_BYTES: usize = 64 << 10;

pub struct Batch<T> {
    items: Vec<T>,
    bytes: usize,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bytes: 0 }
    }
}

impl<T> Batch<T> {
    /// `bytes` is what the item points to. Returns the items once they are enough.
    pub fn add(&mut self, item: T, bytes: usize) -> Option<Vec<T>> {
        self.items.push(item);
        self.bytes += size_of::<T>() + bytes;
        if self.bytes >= BATCH_BYTES { self.take() } else { None }
    }

    /// `None` if it is empty.
    pub fn take(&mut self) -> Option<Vec<T>> {
        Some(std::mem::take(self).items).filter(|items| !items.is_empty())
    }
}
