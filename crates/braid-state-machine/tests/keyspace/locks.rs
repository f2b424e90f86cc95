//! Key locks: mutual exclusion, lock queue order, and timeouts.

use braid_protocol::command::*;
use braid_protocol::*;
use braid_state_machine::*;

use crate::test_shard::{TestShard, make_key};

fn apply_steps(home: &mut TestShard, steps: impl IntoIterator<Item = Step>) -> RequestOutcome {
    home.apply_request(ShardRequest {
        steps: steps.into_iter().collect(),
        ..ShardRequest::default()
    })
}

fn begin_transaction(
    home: &mut TestShard,
    ticket: Option<u64>,
) -> Result<TransactionId, Option<u64>> {
    let begin_step =
        TransactionStep::Begin { keys: Some(vec![make_key("k")]), participants: Vec::new() };
    let steps = [Step::Transaction(begin_step), Step::Run(make_increment_command())];
    match apply_steps(home, steps.into_iter().chain(ticket.map(Step::Ticket))) {
        RequestOutcome::Begun(id, _) => Ok(id),
        RequestOutcome::Locked(_, ticket) => Err(ticket),
        other => panic!("{other:?}"),
    }
}

fn commit_transaction(home: &mut TestShard, id: TransactionId) -> RequestOutcome {
    apply_steps(home, [Step::Transaction(TransactionStep::Commit(id))])
}

fn make_increment_command() -> Command {
    Command::Key { key: make_key("k"), op: KeyOp::Increment(1) }
}

#[test]
fn lock_queue_is_fifo_and_expires_abandoned_tickets() {
    let mut home = TestShard::new();
    let holder = begin_transaction(&mut home, None).unwrap();
    let RequestOutcome::Locked(_, command_ticket) =
        apply_steps(&mut home, [Step::Run(make_increment_command())])
    else {
        panic!()
    };
    let (second_ticket, abandoned_ticket) = (
        begin_transaction(&mut home, None).unwrap_err(),
        begin_transaction(&mut home, None).unwrap_err(),
    );
    home.advance_time(1000);
    commit_transaction(&mut home, holder);
    let last_ticket = begin_transaction(&mut home, None).unwrap_err();
    assert!(
        command_ticket < second_ticket
            && second_ticket < abandoned_ticket
            && abandoned_ticket < last_ticket
    );
    assert_eq!(begin_transaction(&mut home, second_ticket), Err(second_ticket));
    apply_steps(
        &mut home,
        [Step::Run(make_increment_command()), Step::Ticket(command_ticket.unwrap())],
    );
    let holder = begin_transaction(&mut home, second_ticket).unwrap();
    commit_transaction(&mut home, holder);
    assert_eq!(begin_transaction(&mut home, last_ticket), Err(last_ticket));
    home.advance_time(1000);
    let holder = begin_transaction(&mut home, last_ticket).unwrap();
    commit_transaction(&mut home, holder);
    assert_eq!(home.run_command(make_increment_command()).reply, Reply::Integer(5));
}

#[test]
fn flush_deletes_locked_key_after_commit_and_idle_transaction_aborts() {
    let mut home = TestShard::new();
    let holder = begin_transaction(&mut home, None).unwrap();
    home.run_command(Command::Flush { db: None });
    commit_transaction(&mut home, holder);
    let idle_holder = begin_transaction(&mut home, None).unwrap();
    home.advance_time(TICK_ABORT_TIMEOUT.as_millis() as u64 + 1);
    home.apply_due_ticks();
    assert_eq!(commit_transaction(&mut home, idle_holder), RequestOutcome::Aborted);
    assert_eq!(home.run_command(make_increment_command()).reply, Reply::Integer(1));
}
