//! Handlers for the `BRAID.*` commands that describe, change and recover the cluster.

use braid_protocol::{CommandError, NodeId};
use braid_router::CatalogChange;

use crate::client::ClientContext;
use crate::codec::{self, reply};
use crate::commands::stream::ids;
use crate::commands::{Call, HandlerResult};

/// Handles `BRAID.CLUSTER`.
pub async fn describe_cluster(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let status = context.get_user_router().get_status().await?;
    reply::write_cluster_status(context.output, &status);
    Ok(())
}

/// Handles `BRAID.NODE`.
pub async fn change_node_state(
    context: &mut ClientContext<'_>,
    mut call: Call<'_>,
) -> HandlerResult {
    let node = codec::parse_integer(call.take()).and_then(|node| u32::try_from(node).ok());
    let node = node
        .map(NodeId)
        .ok_or_else(|| CommandError::from_message("node ID must be a positive integer"))?;
    let actions: [(_, fn(_) -> _); 3] = [
        ("drain", CatalogChange::Drain),
        ("remove", CatalogChange::Remove),
        ("keep", CatalogChange::CancelDecommission),
    ];
    let action = actions.into_iter().find(|(word, _)| call.take_keyword(word));
    let (_, action) = action.ok_or_else(|| {
        CommandError::from_message("BRAID.NODE action must be DRAIN, REMOVE or KEEP")
    })?;
    context.get_user_router().change_catalog(action(node)).await?;
    context.output.write_ok();
    Ok(())
}

/// Handles `BRAID.RECOVER`.
pub async fn recover_shards(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let confirmation = call.take_option("confirm", 1).then(|| {
        let token =
            str::from_utf8(call.take()).ok().and_then(|hex| u64::from_str_radix(hex, 16).ok());
        token.ok_or_else(|| {
            CommandError::from_message("CONFIRM token must be the plan's 16 hexadecimal digits")
        })
    });
    let confirmation = confirmation.transpose()?;
    if !call.is_empty() {
        return Err(CommandError::from_message(
            "BRAID.RECOVER accepts no argument, or CONFIRM token",
        )
        .into());
    }
    let plan = context.get_user_router().recover_cluster(confirmation).await?;
    reply::write_recovery_plan(context.output, &plan);
    Ok(())
}

/// Handles `BRAID.DROPLOST`.
pub async fn drop_lost_entries(
    context: &mut ClientContext<'_>,
    mut call: Call<'_>,
) -> HandlerResult {
    let (key, after) = (call.take_key(), ids::parse_exact(call.take())?);
    let (next, dropped_count) = context.get_user_router().drop_lost_entries(&key, after).await?;
    let next = next.map(|id| id.to_string());
    context.output.begin_array(2).write_bulk_or_null(next).write_integer(dropped_count);
    Ok(())
}

/// Handles `BRAID.DIGEST`.
pub async fn list_digests(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let digests = context.get_user_router().get_replica_digests().await?;
    context.output.write_array(&digests, reply::write_replica_digest);
    Ok(())
}
