//! Asserts that open transactions agree with their prepared steps and their locks.

use braid_protocol::Step;

use super::records::{NO_BATCH, build_transaction_key, load_open_transactions};
use crate::context::Context;
use crate::rows::{References, RowKey, Table, TypedStore};
use crate::steps::resolve_batches;
use crate::{StoreError, locks};

/// Asserts the transaction invariants, and adds what open transactions own to `references`.
pub(crate) fn assert_invariants(
    cx: &Context<'_>,
    references: &mut References,
) -> Result<(), StoreError> {
    let (mut lock_sets, mut page_count) = (Vec::new(), 0);
    for transaction in load_open_transactions(cx)? {
        let decision =
            cx.store.get(build_transaction_key(Table::Decision, transaction.id).as_ref())?;
        assert!(decision.is_none(), "{:?} is both open and committed", transaction.id);
        for page in 0..transaction.page_count {
            for step in transaction.load_prepared_page(cx, page)? {
                if let Step::Order(order) = step {
                    references.add_placement(&resolve_batches(&order.placement, NO_BATCH));
                }
            }
        }
        transaction.imported_objects.iter().for_each(|&object| references.add_object(object));
        page_count += transaction.page_count as usize;
        lock_sets.push(transaction.keys);
    }
    let row_count = cx.store.load_all::<()>(RowKey::new(Table::Prepared))?.len();
    assert_eq!(row_count, page_count, "rows of prepared steps");
    locks::assert_invariants(cx, &lock_sets)
}
