//! Dry runs: executes steps to compute their results, without modifying the store.

use super::{ChangeNotifications, Context};
use crate::store::OverlayStore;

/// Calls `run` with an overlay of the store that buffers its writes, then discards the overlay.
pub(crate) fn execute_dry_run<T>(cx: &Context<'_>, run: impl FnOnce(&mut Context<'_>) -> T) -> T {
    run(&mut Context {
        store: &mut OverlayStore::new(cx.store),
        notifications: &mut ChangeNotifications::AllKeys,
        volatile: None,
        ..*cx
    })
}
