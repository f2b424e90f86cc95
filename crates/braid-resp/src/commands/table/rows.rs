//! The command table. Each subcommand must follow its parent.

use super::CommandGroup::{
    Cluster, Connection, Generic, List, PubSub, Scripting, Server, SortedSet, Stream, String,
    Transactions,
};
use super::RequiredPermission::{Admin, Login, NoAuth, Read, Write};
use super::builder::{new_help_spec, new_spec, route_blocking, route_command, run_locally};
use super::{CommandSpec, Dispatch, Handler, KeySpec, LocalHandler, MultiPolicy};
use crate::commands::connection::{self, client};
use crate::commands::key::{self, expiry};
use crate::commands::server::{self, acl, cluster, command, config, info, slowlog};
use crate::commands::{group, list, pubsub, sorted_set, stream, string, transaction, unsupported};

const NO_KEYS: KeySpec = KeySpec::None;
const ONE_KEY: KeySpec = KeySpec::First(1);
const TWO_KEYS: KeySpec = KeySpec::First(2);
/// For a container command, which only has subcommands. Its arity prevents it from running.
const CONTAINER: Dispatch = run_locally(command::show_help);
const NO_LUA: Dispatch = route_command(unsupported::reject_script);
const NO_LUA_SUMMARY: &str = "Fails, because Braid does not support Lua.";
const NO_CLUSTER_SUMMARY: &str =
    "Fails as on a standalone Redis, because every node serves every key.";

macro_rules! run_async {
    ($run:path) => {
        run_async!(Handler::Local, $run)
    };
    ($handler:path, $run:path) => {
        Dispatch::Handler($handler(LocalHandler::Async(|context, call| {
            Box::pin($run(context, call))
        })))
    };
}

#[rustfmt::skip]
pub static COMMANDS: &[CommandSpec] = &[
    // Streams
    new_spec(Stream, "xack", -4, Write, ONE_KEY, route_command(group::xack))
        .with_usage("key group id...").with_summary("Acknowledges entries."),
    new_spec(Stream, "xackdel", -6, Write, ONE_KEY, route_command(group::xackdel))
        .with_usage("key group [KEEPREF | DELREF | ACKED] IDS count id...")
        .with_summary("Acknowledges entries, and deletes them."),
    new_spec(Stream, "xadd", -5, Write, ONE_KEY, Dispatch::Handler(Handler::Add))
        .with_usage("key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] \
                [IDMPAUTO producer | IDMP producer name] \
                [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> <field value>...")
        .with_summary("Appends an entry."),
    new_spec(Stream, "xautoclaim", -6, Write, ONE_KEY, route_command(group::xautoclaim))
        .with_usage("key group consumer min-idle-ms start [COUNT count] [JUSTID]")
        .with_summary("Claims idle pending entries."),
    new_spec(Stream, "xcfgset", -2, Write, ONE_KEY, route_command(stream::xcfgset))
        .with_usage("key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]")
        .with_summary("Sets the retention time and maximum count of idempotency keys."),
    new_spec(Stream, "xclaim", -6, Write, ONE_KEY, route_command(group::xclaim))
        .with_usage("key group consumer min-idle-ms id... [IDLE ms] [TIME unix-ms] \
                [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID id]")
        .with_summary("Claims the specified pending entries."),
    new_spec(Stream, "xdel", -3, Write, ONE_KEY, route_command(stream::xdel))
        .with_usage("key id...").with_summary("Deletes entries."),
    new_spec(Stream, "xdelex", -5, Write, ONE_KEY, route_command(stream::xdelex))
        .with_usage("key [KEEPREF | DELREF | ACKED] IDS count id...")
        .with_summary("Deletes entries, with control over consumer group references."),
    new_spec(Stream, "xgroup", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Manages consumer groups."),
    new_spec(Stream, "xgroup|create", -5, Write, ONE_KEY, route_command(group::create_group))
        .with_usage("key group <id | $> [MKSTREAM] [ENTRIESREAD count]")
        .with_summary("Creates a consumer group that starts after an ID."),
    new_spec(Stream, "xgroup|createconsumer", 5, Write, ONE_KEY,
        route_command(group::create_consumer))
        .with_usage("key group consumer").with_summary("Adds a consumer."),
    new_spec(Stream, "xgroup|delconsumer", 5, Write, ONE_KEY, route_command(group::delete_consumer))
        .with_usage("key group consumer")
        .with_summary("Removes a consumer and its pending entries."),
    new_spec(Stream, "xgroup|destroy", 4, Write, ONE_KEY, route_command(group::destroy_group))
        .with_usage("key group").with_summary("Removes a group."),
    new_spec(Stream, "xgroup|setid", -5, Write, ONE_KEY, route_command(group::set_group_id))
        .with_usage("key group <id | $> [ENTRIESREAD count]")
        .with_summary("Sets a group's last delivered ID."),
    new_help_spec(Stream, "xgroup|help"),
    new_spec(Stream, "xidmprecord", 5, Write, ONE_KEY, route_command(stream::xidmprecord))
        .with_usage("key producer name id").with_summary("Records an entry's idempotency key."),
    new_spec(Stream, "xinfo", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Describes streams, groups and consumers."),
    new_spec(Stream, "xinfo|consumers", 4, Read, ONE_KEY, route_command(group::list_consumers))
        .with_usage("key group").with_summary("Lists a group's consumers."),
    new_spec(Stream, "xinfo|groups", 3, Read, ONE_KEY, route_command(group::list_groups))
        .with_usage("key").with_summary("Lists a stream's groups."),
    new_spec(Stream, "xinfo|stream", -3, Read, ONE_KEY, route_command(stream::describe_stream))
        .with_usage("key [FULL [COUNT count]]").with_summary("Describes a stream."),
    new_help_spec(Stream, "xinfo|help"),
    new_spec(Stream, "xlen", 2, Read, ONE_KEY, route_command(stream::xlen))
        .with_usage("key").with_summary("Counts a stream's entries."),
    new_spec(Stream, "xnack", -7, Write, ONE_KEY, route_command(group::xnack))
        .with_usage("key group <SILENT | FAIL | FATAL> IDS count id... [RETRYCOUNT count] [FORCE]")
        .with_summary("Releases pending entries for redelivery."),
    new_spec(Stream, "xpending", -3, Read, ONE_KEY, route_command(group::xpending))
        .with_usage("key group [[IDLE min-idle-ms] start end count [consumer]]")
        .with_summary("Lists or summarizes a group's pending entries."),
    new_spec(Stream, "xrange", -4, Read, ONE_KEY, route_command(stream::xrange))
        .with_usage("key start end [COUNT count]")
        .with_summary("Returns the entries between two IDs."),
    new_spec(Stream, "xread", -4, Read, KeySpec::Streams, route_blocking(stream::xread))
        .with_usage("[COUNT count] [BLOCK ms] STREAMS key... id...")
        .with_summary("Returns the entries after an ID, and can block until some arrive."),
    new_spec(Stream, "xreadgroup", -7, Write, KeySpec::Streams, route_blocking(group::xreadgroup))
        .with_usage("GROUP group consumer [COUNT count] [BLOCK ms] [CLAIM min-idle-ms] \
                [NOACK] STREAMS key... id...")
        .with_summary("Delivers entries to one of a group's consumers."),
    new_spec(Stream, "xrevrange", -4, Read, ONE_KEY, route_command(stream::xrevrange))
        .with_usage("key end start [COUNT count]")
        .with_summary("Returns the entries between two IDs, newest first."),
    new_spec(Stream, "xsetid", -3, Write, ONE_KEY, route_command(stream::xsetid))
        .with_usage("key last-id [ENTRIESADDED count] [MAXDELETEDID id]")
        .with_summary("Sets a stream's last ID."),
    new_spec(Stream, "xtrim", -4, Write, ONE_KEY, route_command(stream::xtrim))
        .with_usage("key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] \
                [KEEPREF | DELREF | ACKED]")
        .with_summary("Removes a stream's oldest entries."),

    // Braid extensions
    new_spec(Server, "braid.cluster", 1, Read, NO_KEYS, run_async!(cluster::describe_cluster))
        .with_summary("Describes the nodes and shards."),
    new_spec(Server, "braid.digest", 1, Admin, NO_KEYS, run_async!(cluster::list_digests))
        .with_summary("Hashes the state of this node's replicas."),
    new_spec(Server, "braid.droplost", 3, Admin, NO_KEYS, run_async!(cluster::drop_lost_entries))
        .with_usage("name after")
        .with_summary("Deletes a stream's entries whose data a recovery lost."),
    new_spec(Stream, "braid.group", -3, Write, ONE_KEY, route_command(group::configure_group))
        .with_usage("key group [ORDERED <YES | NO>] [ACK-TIMEOUT ms] [MAX-DELIVERIES count] \
                [DEAD-LETTER key] [CONSUMER-EXPIRY ms]")
        .with_summary("Gets or sets a group's policy."),
    new_spec(Server, "braid.node", 3, Admin, NO_KEYS, run_async!(cluster::change_node_state))
        .with_usage("id <DRAIN | REMOVE | KEEP>")
        .with_summary("Starts or cancels a node's decommission."),
    new_spec(Stream, "braid.partitions", 2, Read, ONE_KEY, Dispatch::Handler(Handler::Partitions))
        .with_usage("key").with_summary("Lists a stream's partitions and their placement."),
    new_spec(Stream, "braid.pending", 5, Read, ONE_KEY, route_command(group::list_pending))
        .with_usage("key group start count")
        .with_summary("Lists pending entries with the Unix times of their deliveries."),
    new_spec(Server, "braid.recover", -1, Admin, NO_KEYS, run_async!(cluster::recover_shards))
        .with_usage("[CONFIRM token]")
        .with_summary("Plans or runs the recovery of shards that have no majority."),
    new_spec(Stream, "braid.setiids", 4, Write, ONE_KEY,
        route_command(stream::parse_idempotency_counts))
        .with_usage("key added duplicates")
        .with_summary("Sets a stream's iids-added and iids-duplicates."),
    new_spec(Stream, "braid.setseen", 6, Write, ONE_KEY, route_command(group::set_seen_times))
        .with_usage("key group consumer seen-unix-ms active-unix-ms")
        .with_summary("Sets a consumer's seen-time and active-time."),
    new_spec(Stream, "braid.stream", -2, Write, ONE_KEY, route_command(stream::configure_stream))
        .with_usage("key [PARTITIONS <count | AUTO>] [PARTITION-BY field] [MAX-AGE ms] \
                [MAX-BYTES count] [KEEP-UNREAD <YES | NO>]")
        .with_summary("Gets or sets a stream's settings."),
    #[cfg(feature = "next-version")]
    new_spec(Generic, "braid.touch", 2, Write, ONE_KEY, route_command(key::touch_key))
        .with_usage("key").with_summary("Logs a write, and returns whether the key exists."),

    // Keys
    new_spec(Generic, "copy", -3, Write, TWO_KEYS, route_command(key::copy))
        .with_usage("key new-key [DB index] [REPLACE]").with_summary("Copies a key."),
    new_spec(Server, "dbsize", 1, Read, NO_KEYS, route_command(key::dbsize))
        .with_summary("Counts the database's keys."),
    new_spec(Generic, "del", -2, Write, KeySpec::All, route_command(key::del))
        .with_usage("key...").with_summary("Deletes keys."),
    new_spec(Generic, "exists", -2, Read, KeySpec::All, route_command(key::exists))
        .with_usage("key...").with_summary("Counts the specified keys that exist."),
    new_spec(Generic, "expire", -3, Write, ONE_KEY, route_command(expiry::expire))
        .with_usage("key seconds [NX | XX | GT | LT]...")
        .with_summary("Sets a key's TTL in seconds."),
    new_spec(Generic, "expireat", -3, Write, ONE_KEY, route_command(expiry::expireat))
        .with_usage("key unix-seconds [NX | XX | GT | LT]...")
        .with_summary("Sets a key's expiry to a Unix time in seconds."),
    new_spec(Generic, "expiretime", 2, Read, ONE_KEY, route_command(expiry::expiretime))
        .with_usage("key").with_summary("Returns a key's expiry as a Unix time in seconds."),
    new_spec(Server, "flushall", -1, Admin, NO_KEYS, route_command(key::flushall))
        .with_usage("[ASYNC | SYNC]").with_summary("Deletes the keys of every database."),
    new_spec(Server, "flushdb", -1, Admin, NO_KEYS, route_command(key::flushdb))
        .with_usage("[ASYNC | SYNC]").with_summary("Deletes the database's keys."),
    new_spec(Generic, "keys", 2, Read, NO_KEYS, route_command(key::keys))
        .with_usage("pattern").with_summary("Lists the keys that match a pattern."),
    new_spec(Server, "memory", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Reports memory usage."),
    new_spec(Server, "memory|usage", -3, Read, ONE_KEY, route_command(key::memory_usage))
        .with_usage("key [SAMPLES count]").with_summary("Returns a key's size in bytes."),
    new_help_spec(Server, "memory|help"),
    new_spec(Generic, "persist", 2, Write, ONE_KEY, route_command(expiry::persist))
        .with_usage("key").with_summary("Removes a key's expiry."),
    new_spec(Generic, "pexpire", -3, Write, ONE_KEY, route_command(expiry::pexpire))
        .with_usage("key ms [NX | XX | GT | LT]...")
        .with_summary("Sets a key's TTL in milliseconds."),
    new_spec(Generic, "pexpireat", -3, Write, ONE_KEY, route_command(expiry::pexpireat))
        .with_usage("key unix-ms [NX | XX | GT | LT]...")
        .with_summary("Sets a key's expiry to a Unix time in milliseconds."),
    new_spec(Generic, "pexpiretime", 2, Read, ONE_KEY, route_command(expiry::pexpiretime))
        .with_usage("key").with_summary("Returns a key's expiry as a Unix time in milliseconds."),
    new_spec(Generic, "pttl", 2, Read, ONE_KEY, route_command(expiry::pttl))
        .with_usage("key").with_summary("Returns a key's TTL in milliseconds."),
    new_spec(Generic, "rename", 3, Write, TWO_KEYS, route_command(key::rename))
        .with_usage("key new-key").with_summary("Renames a key, and overwrites the destination."),
    new_spec(Generic, "renamenx", 3, Write, TWO_KEYS, route_command(key::renamenx))
        .with_usage("key new-key").with_summary("Renames a key if the destination does not exist."),
    new_spec(Generic, "scan", -2, Read, NO_KEYS, route_command(key::scan))
        .with_usage("cursor [MATCH pattern] [COUNT count] [TYPE type]")
        .with_summary("Lists keys a page at a time."),
    new_spec(Generic, "touch", -2, Read, KeySpec::All, route_command(key::exists))
        .with_usage("key...").with_summary("Same as EXISTS, because keys are never evicted."),
    new_spec(Generic, "ttl", 2, Read, ONE_KEY, route_command(expiry::ttl))
        .with_usage("key").with_summary("Returns a key's TTL in seconds."),
    new_spec(Generic, "type", 2, Read, ONE_KEY, route_command(key::get_type))
        .with_usage("key").with_summary("Returns a key's type."),
    new_spec(Generic, "unlink", -2, Write, KeySpec::All, route_command(key::del))
        .with_usage("key...").with_summary("Deletes keys."),

    // Strings
    new_spec(String, "decr", 2, Write, ONE_KEY, route_command(string::decr))
        .with_usage("key").with_summary("Decrements an integer by one."),
    new_spec(String, "decrby", 3, Write, ONE_KEY, route_command(string::decrby))
        .with_usage("key amount").with_summary("Decrements an integer by an amount."),
    new_spec(String, "get", 2, Read, ONE_KEY, route_command(string::get))
        .with_usage("key").with_summary("Returns a string."),
    new_spec(String, "getdel", 2, Write, ONE_KEY, route_command(string::getdel))
        .with_usage("key").with_summary("Returns a string, and deletes it."),
    new_spec(String, "getex", -2, Write, ONE_KEY, route_command(string::getex))
        .with_usage("key [EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | PERSIST]")
        .with_summary("Returns a string, and changes its expiry."),
    new_spec(String, "getset", 3, Write, ONE_KEY, route_command(string::getset))
        .with_usage("key value").with_summary("Stores a string, and returns the previous value."),
    new_spec(String, "incr", 2, Write, ONE_KEY, route_command(string::incr))
        .with_usage("key").with_summary("Increments an integer by one."),
    new_spec(String, "incrby", 3, Write, ONE_KEY, route_command(string::incrby))
        .with_usage("key amount").with_summary("Increments an integer by an amount."),
    new_spec(String, "psetex", 4, Write, ONE_KEY, route_command(string::psetex))
        .with_usage("key ms value").with_summary("Stores a string with a TTL in milliseconds."),
    new_spec(String, "set", -3, Write, ONE_KEY, route_command(string::set))
        .with_usage("key value [NX | XX | IFEQ value | IFNE value | IFDEQ digest | IFDNE digest] \
                [GET] [EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | KEEPTTL]")
        .with_summary("Stores a string."),
    new_spec(String, "setex", 4, Write, ONE_KEY, route_command(string::setex))
        .with_usage("key seconds value").with_summary("Stores a string with a TTL in seconds."),
    new_spec(String, "setnx", 3, Write, ONE_KEY, route_command(string::setnx))
        .with_usage("key value").with_summary("Stores a string if the key does not exist."),

    // Lists
    new_spec(List, "blmove", 6, Write, TWO_KEYS, route_blocking(list::blmove))
        .with_usage("key to-key <LEFT | RIGHT> <LEFT | RIGHT> seconds")
        .with_summary("Blocking variant of LMOVE."),
    new_spec(List, "blmpop", -5, Write, KeySpec::Counted(1), route_blocking(list::blmpop))
        .with_usage("seconds count key... <LEFT | RIGHT> [COUNT count]")
        .with_summary("Blocking variant of LMPOP."),
    new_spec(List, "blpop", -3, Write, KeySpec::AllButLast, route_blocking(list::blpop))
        .with_usage("key... seconds")
        .with_summary("Pops the leftmost item of the first non-empty list, or blocks."),
    new_spec(List, "brpop", -3, Write, KeySpec::AllButLast, route_blocking(list::brpop))
        .with_usage("key... seconds")
        .with_summary("Pops the rightmost item of the first non-empty list, or blocks."),
    new_spec(List, "brpoplpush", 4, Write, TWO_KEYS, route_blocking(list::brpoplpush))
        .with_usage("key to-key seconds").with_summary("Blocking variant of RPOPLPUSH."),
    new_spec(List, "lindex", 3, Read, ONE_KEY, route_command(list::lindex))
        .with_usage("key index").with_summary("Returns the item at an index."),
    new_spec(List, "linsert", 5, Write, ONE_KEY, route_command(list::linsert))
        .with_usage("key <BEFORE | AFTER> pivot item")
        .with_summary("Inserts an item next to a pivot."),
    new_spec(List, "llen", 2, Read, ONE_KEY, route_command(list::llen))
        .with_usage("key").with_summary("Counts a list's items."),
    new_spec(List, "lmove", 5, Write, TWO_KEYS, route_command(list::lmove))
        .with_usage("key to-key <LEFT | RIGHT> <LEFT | RIGHT>")
        .with_summary("Moves an item from an end of one list to an end of another."),
    new_spec(List, "lmpop", -4, Write, KeySpec::Counted(0), route_command(list::lmpop))
        .with_usage("count key... <LEFT | RIGHT> [COUNT count]")
        .with_summary("Pops items from the first non-empty list."),
    new_spec(List, "lpop", -2, Write, ONE_KEY, route_command(list::lpop))
        .with_usage("key [count]").with_summary("Pops items from the left."),
    new_spec(List, "lpos", -3, Read, ONE_KEY, route_command(list::lpos))
        .with_usage("key item [RANK rank] [COUNT count] [MAXLEN length]")
        .with_summary("Returns the indexes of matching items."),
    new_spec(List, "lpush", -3, Write, ONE_KEY, route_command(list::lpush))
        .with_usage("key item...").with_summary("Pushes items on the left."),
    new_spec(List, "lpushx", -3, Write, ONE_KEY, route_command(list::lpushx))
        .with_usage("key item...").with_summary("Pushes items on the left of a list that exists."),
    new_spec(List, "lrange", 4, Read, ONE_KEY, route_command(list::lrange))
        .with_usage("key start stop").with_summary("Returns the items between two indexes."),
    new_spec(List, "lrem", 4, Write, ONE_KEY, route_command(list::lrem))
        .with_usage("key count item").with_summary("Removes items by value."),
    new_spec(List, "lset", 4, Write, ONE_KEY, route_command(list::lset))
        .with_usage("key index item").with_summary("Replaces the item at an index."),
    new_spec(List, "ltrim", 4, Write, ONE_KEY, route_command(list::ltrim))
        .with_usage("key start stop").with_summary("Keeps only the items between two indexes."),
    new_spec(List, "rpop", -2, Write, ONE_KEY, route_command(list::rpop))
        .with_usage("key [count]").with_summary("Pops items from the right."),
    new_spec(List, "rpoplpush", 3, Write, TWO_KEYS, route_command(list::rpoplpush))
        .with_usage("key to-key")
        .with_summary("Moves an item from the right of one list to the left of another."),
    new_spec(List, "rpush", -3, Write, ONE_KEY, route_command(list::rpush))
        .with_usage("key item...").with_summary("Pushes items on the right."),
    new_spec(List, "rpushx", -3, Write, ONE_KEY, route_command(list::rpushx))
        .with_usage("key item...").with_summary("Pushes items on the right of a list that exists."),

    // Sorted sets
    new_spec(SortedSet, "bzmpop", -5, Write, KeySpec::Counted(1),
        route_blocking(sorted_set::bzmpop))
        .with_usage("seconds count key... <MIN | MAX> [COUNT count]")
        .with_summary("Blocking variant of ZMPOP."),
    new_spec(SortedSet, "bzpopmax", -3, Write, KeySpec::AllButLast,
        route_blocking(sorted_set::bzpopmax))
        .with_usage("key... seconds")
        .with_summary("Pops the highest member of the first non-empty set, or blocks."),
    new_spec(SortedSet, "bzpopmin", -3, Write, KeySpec::AllButLast,
        route_blocking(sorted_set::bzpopmin))
        .with_usage("key... seconds")
        .with_summary("Pops the lowest member of the first non-empty set, or blocks."),
    new_spec(SortedSet, "zadd", -4, Write, ONE_KEY, route_command(sorted_set::zadd))
        .with_usage("key [NX | XX] [GT | LT] [CH] [INCR] <score member>...")
        .with_summary("Adds members, or changes their scores."),
    new_spec(SortedSet, "zcard", 2, Read, ONE_KEY, route_command(sorted_set::zcard))
        .with_usage("key").with_summary("Counts a set's members."),
    new_spec(SortedSet, "zcount", 4, Read, ONE_KEY, route_command(sorted_set::zcount))
        .with_usage("key min max").with_summary("Counts the members between two scores."),
    new_spec(SortedSet, "zincrby", 4, Write, ONE_KEY, route_command(sorted_set::zincrby))
        .with_usage("key amount member").with_summary("Increments a member's score."),
    new_spec(SortedSet, "zlexcount", 4, Read, ONE_KEY, route_command(sorted_set::zlexcount))
        .with_usage("key min max").with_summary("Counts the members in a lexicographic range."),
    new_spec(SortedSet, "zmpop", -4, Write, KeySpec::Counted(0), route_command(sorted_set::zmpop))
        .with_usage("count key... <MIN | MAX> [COUNT count]")
        .with_summary("Pops members from the first non-empty set."),
    new_spec(SortedSet, "zmscore", -3, Read, ONE_KEY, route_command(sorted_set::zmscore))
        .with_usage("key member...").with_summary("Returns several members' scores."),
    new_spec(SortedSet, "zpopmax", -2, Write, ONE_KEY, route_command(sorted_set::zpopmax))
        .with_usage("key [count]").with_summary("Pops the highest members."),
    new_spec(SortedSet, "zpopmin", -2, Write, ONE_KEY, route_command(sorted_set::zpopmin))
        .with_usage("key [count]").with_summary("Pops the lowest members."),
    new_spec(SortedSet, "zrange", -4, Read, ONE_KEY, route_command(sorted_set::zrange))
        .with_usage("key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]")
        .with_summary("Returns the members between two ranks, scores or strings."),
    new_spec(SortedSet, "zrangebylex", -4, Read, ONE_KEY, route_command(sorted_set::zrangebylex))
        .with_usage("key min max [LIMIT offset count]")
        .with_summary("Returns the members in a lexicographic range."),
    new_spec(SortedSet, "zrangebyscore", -4, Read, ONE_KEY,
        route_command(sorted_set::zrangebyscore))
        .with_usage("key min max [WITHSCORES] [LIMIT offset count]")
        .with_summary("Returns the members between two scores."),
    new_spec(SortedSet, "zrangestore", -5, Write, TWO_KEYS, route_command(sorted_set::zrangestore))
        .with_usage("to-key key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count]")
        .with_summary("Stores the result of ZRANGE as another set."),
    new_spec(SortedSet, "zrank", -3, Read, ONE_KEY, route_command(sorted_set::zrank))
        .with_usage("key member [WITHSCORE]")
        .with_summary("Returns a member's rank, lowest first."),
    new_spec(SortedSet, "zrem", -3, Write, ONE_KEY, route_command(sorted_set::zrem))
        .with_usage("key member...").with_summary("Removes members."),
    new_spec(SortedSet, "zremrangebylex", 4, Write, ONE_KEY,
        route_command(sorted_set::zremrangebylex))
        .with_usage("key min max").with_summary("Removes the members in a lexicographic range."),
    new_spec(SortedSet, "zremrangebyrank", 4, Write, ONE_KEY,
        route_command(sorted_set::zremrangebyrank))
        .with_usage("key start stop").with_summary("Removes the members between two ranks."),
    new_spec(SortedSet, "zremrangebyscore", 4, Write, ONE_KEY,
        route_command(sorted_set::zremrangebyscore))
        .with_usage("key min max").with_summary("Removes the members between two scores."),
    new_spec(SortedSet, "zrevrange", -4, Read, ONE_KEY, route_command(sorted_set::zrevrange))
        .with_usage("key start stop [WITHSCORES]")
        .with_summary("Returns the members between two ranks, highest first."),
    new_spec(SortedSet, "zrevrangebylex", -4, Read, ONE_KEY,
        route_command(sorted_set::zrevrangebylex))
        .with_usage("key max min [LIMIT offset count]")
        .with_summary("Returns the members in a lexicographic range, in reverse."),
    new_spec(SortedSet, "zrevrangebyscore", -4, Read, ONE_KEY,
        route_command(sorted_set::zrevrangebyscore))
        .with_usage("key max min [WITHSCORES] [LIMIT offset count]")
        .with_summary("Returns the members between two scores, highest first."),
    new_spec(SortedSet, "zrevrank", -3, Read, ONE_KEY, route_command(sorted_set::zrevrank))
        .with_usage("key member [WITHSCORE]")
        .with_summary("Returns a member's rank, highest first."),
    new_spec(SortedSet, "zscore", 3, Read, ONE_KEY, route_command(sorted_set::zscore))
        .with_usage("key member").with_summary("Returns a member's score."),

    // Transactions
    new_spec(Transactions, "discard", 1, Login, NO_KEYS, Dispatch::Discard)
        .with_summary("Discards the queued commands.").with_multi_policy(MultiPolicy::Immediate),
    new_spec(Transactions, "exec", 1, Login, NO_KEYS, Dispatch::Exec)
        .with_summary("Runs the queued commands atomically.")
        .with_multi_policy(MultiPolicy::Immediate),
    new_spec(Transactions, "multi", 1, Login, NO_KEYS, Dispatch::Multi)
        .with_summary("Starts a transaction.").with_multi_policy(MultiPolicy::Immediate),
    new_spec(Transactions, "unwatch", 1, Login, NO_KEYS, run_locally(transaction::unwatch))
        .with_summary("Stops watching keys."),
    new_spec(Transactions, "watch", -2, Read, KeySpec::All, run_async!(transaction::watch))
        .with_usage("key...")
        .with_summary("Aborts the next EXEC if one of the keys changes.")
        .with_multi_policy(MultiPolicy::Fails),

    // Pub/sub
    new_spec(PubSub, "psubscribe", -2, Read, NO_KEYS, run_async!(pubsub::psubscribe))
        .with_usage("pattern...").with_summary("Subscribes to channel patterns.")
        .allow_in_subscriber_mode(),
    new_spec(PubSub, "publish", 3, Write, NO_KEYS, run_async!(Handler::Publish, pubsub::publish))
        .with_usage("channel message")
        .with_summary("Sends a message, and counts its receivers in the cluster."),
    new_spec(PubSub, "pubsub", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Describes the cluster's subscriptions."),
    new_spec(PubSub, "pubsub|channels", -2, Read, NO_KEYS, run_async!(pubsub::list_channels))
        .with_usage("[pattern]").with_summary("Lists the channels that have subscribers."),
    new_spec(PubSub, "pubsub|numpat", 2, Read, NO_KEYS, run_async!(pubsub::count_patterns))
        .with_summary("Counts the patterns that have subscribers."),
    new_spec(PubSub, "pubsub|numsub", -2, Read, NO_KEYS, run_async!(pubsub::count_subscribers))
        .with_usage("[channel...]").with_summary("Counts each channel's subscribers."),
    new_spec(PubSub, "pubsub|shardchannels", -2, Read, NO_KEYS,
        run_async!(pubsub::list_shard_channels))
        .with_usage("[pattern]").with_summary("Lists the shard channels that have subscribers."),
    new_spec(PubSub, "pubsub|shardnumsub", -2, Read, NO_KEYS,
        run_async!(pubsub::count_shard_subscribers))
        .with_usage("[channel...]").with_summary("Counts each shard channel's subscribers."),
    new_help_spec(PubSub, "pubsub|help"),
    new_spec(PubSub, "punsubscribe", -1, Login, NO_KEYS, run_async!(pubsub::punsubscribe))
        .with_usage("[pattern...]").with_summary("Unsubscribes from patterns.")
        .allow_in_subscriber_mode(),
    new_spec(PubSub, "spublish", 3, Write, NO_KEYS, run_async!(Handler::Publish, pubsub::spublish))
        .with_usage("channel message").with_summary("Sends a message to a shard channel."),
    new_spec(PubSub, "ssubscribe", -2, Read, NO_KEYS, run_async!(pubsub::ssubscribe))
        .with_usage("channel...").with_summary("Subscribes to shard channels.")
        .with_multi_policy(MultiPolicy::Rejected).allow_in_subscriber_mode(),
    new_spec(PubSub, "subscribe", -2, Read, NO_KEYS, run_async!(pubsub::subscribe))
        .with_usage("channel...").with_summary("Subscribes to channels.")
        .allow_in_subscriber_mode(),
    new_spec(PubSub, "sunsubscribe", -1, Login, NO_KEYS, run_async!(pubsub::sunsubscribe))
        .with_usage("[channel...]").with_summary("Unsubscribes from shard channels.")
        .allow_in_subscriber_mode(),
    new_spec(PubSub, "unsubscribe", -1, Login, NO_KEYS, run_async!(pubsub::unsubscribe))
        .with_usage("[channel...]").with_summary("Unsubscribes from channels.")
        .allow_in_subscriber_mode(),

    // Connection
    new_spec(Connection, "auth", -2, NoAuth, NO_KEYS, run_async!(connection::auth))
        .with_usage("[user] password").with_summary("Authenticates the connection."),
    new_spec(Connection, "client", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Describes and manages this node's connections."),
    new_spec(Connection, "client|getname", 2, Login, NO_KEYS, run_locally(client::get_name))
        .with_summary("Returns this connection's name."),
    new_spec(Connection, "client|id", 2, Login, NO_KEYS, run_locally(client::get_id))
        .with_summary("Returns this connection's ID."),
    new_spec(Connection, "client|info", 2, Login, NO_KEYS, run_locally(client::get_info))
        .with_summary("Describes this connection."),
    new_spec(Connection, "client|kill", -3, Admin, NO_KEYS, run_async!(client::kill_clients))
        .with_usage("<address | <filter value>...>")
        .with_summary("Closes connections. The filters are ID, ADDR, LADDR, USER, TYPE, MAXAGE and \
                SKIPME."),
    new_spec(Connection, "client|list", -2, Admin, NO_KEYS, run_locally(client::list_clients))
        .with_usage("[TYPE type | ID id...]")
        .with_summary("Describes the connections to this node."),
    new_spec(Connection, "client|setinfo", 4, Login, NO_KEYS, run_locally(client::set_info))
        .with_usage("<LIB-NAME | LIB-VER> value")
        .with_summary("Records which library this connection uses."),
    new_spec(Connection, "client|setname", 3, Login, NO_KEYS, run_locally(client::set_name))
        .with_usage("name").with_summary("Sets this connection's name."),
    new_spec(Connection, "client|unblock", -3, Admin, NO_KEYS, run_locally(client::unblock_client))
        .with_usage("id [TIMEOUT | ERROR]")
        .with_summary("Interrupts another connection's blocking read."),
    new_help_spec(Connection, "client|help"),
    new_spec(Connection, "echo", 2, Login, NO_KEYS,
        Dispatch::Handler(Handler::Echo(connection::ping)))
        .with_usage("text").with_summary("Returns its argument."),
    new_spec(Connection, "hello", -1, NoAuth, NO_KEYS, run_async!(connection::hello))
        .with_usage("[protocol [AUTH user password] [SETNAME name]]")
        .with_summary("Selects the protocol version, and can authenticate."),
    new_spec(Connection, "ping", -1, Login, NO_KEYS,
        Dispatch::Handler(Handler::Echo(connection::ping)))
        .with_usage("[text]").with_summary("Returns PONG, or its argument.")
        .allow_in_subscriber_mode(),
    new_spec(Connection, "quit", -1, NoAuth, NO_KEYS, run_locally(connection::quit))
        .with_summary("Closes the connection.").with_multi_policy(MultiPolicy::Immediate)
        .allow_in_subscriber_mode(),
    new_spec(Connection, "reset", 1, NoAuth, NO_KEYS, run_locally(connection::reset))
        .with_summary("Resets the connection's state.").with_multi_policy(MultiPolicy::Discards)
        .allow_in_subscriber_mode(),
    new_spec(Connection, "select", 2, Login, NO_KEYS, Dispatch::Handler(Handler::Select))
        .with_usage("index").with_summary("Selects the database."),

    // Server
    new_spec(Server, "acl", -2, Login, NO_KEYS, CONTAINER).with_summary("Manages users."),
    new_spec(Server, "acl|cat", -2, Login, NO_KEYS, run_locally(acl::list_categories))
        .with_usage("[category]").with_summary("Lists the ACL categories, or the commands in one."),
    new_spec(Server, "acl|deluser", -3, Admin, NO_KEYS, run_async!(acl::delete_user))
        .with_usage("user...").with_summary("Removes users, and closes their connections."),
    new_spec(Server, "acl|genpass", -2, Login, NO_KEYS, run_locally(acl::generate_password))
        .with_usage("[bits]").with_summary("Generates a random password."),
    new_spec(Server, "acl|getuser", 3, Admin, NO_KEYS, run_async!(acl::get_user))
        .with_usage("user").with_summary("Describes a user."),
    new_spec(Server, "acl|list", 2, Admin, NO_KEYS, run_async!(acl::list_rules))
        .with_summary("Returns every user's rules."),
    new_spec(Server, "acl|setuser", -3, Admin, NO_KEYS, run_async!(acl::set_user))
        .with_usage("user [rule...]").with_summary("Creates or updates a user, on every node."),
    new_spec(Server, "acl|users", 2, Admin, NO_KEYS, run_async!(acl::list_users))
        .with_summary("Lists the user names."),
    new_spec(Server, "acl|whoami", 2, Login, NO_KEYS, run_locally(acl::get_current_user))
        .with_summary("Returns this connection's user name."),
    new_help_spec(Server, "acl|help"),
    new_spec(Server, "command", -1, Login, NO_KEYS, run_locally(command::describe_commands))
        .with_summary("Describes every command."),
    new_spec(Server, "command|count", 2, Login, NO_KEYS, run_locally(command::count_commands))
        .with_summary("Counts the commands."),
    new_spec(Server, "command|docs", -2, Login, NO_KEYS, run_locally(command::document_commands))
        .with_usage("[name...]").with_summary("Returns command documentation."),
    new_spec(Server, "command|getkeys", -3, Login, NO_KEYS, run_locally(command::get_keys))
        .with_usage("command [argument...]").with_summary("Extracts the keys from a command."),
    new_spec(Server, "command|info", -2, Login, NO_KEYS, run_locally(command::describe_commands))
        .with_usage("[name...]").with_summary("Returns commands' arity, flags and keys."),
    new_spec(Server, "command|list", -2, Login, NO_KEYS, run_locally(command::list_commands))
        .with_usage("[FILTERBY <ACLCAT category | PATTERN pattern | MODULE name>]")
        .with_summary("Lists the command names."),
    new_help_spec(Server, "command|help"),
    new_spec(Server, "config", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Reads and changes settings."),
    new_spec(Server, "config|get", -3, Admin, NO_KEYS, run_async!(config::get_config))
        .with_usage("pattern...").with_summary("Returns the settings that match."),
    new_spec(Server, "config|resetstat", 2, Admin, NO_KEYS, run_locally(config::reset_stats))
        .with_summary("Resets this node's INFO counters."),
    new_spec(Server, "config|set", -4, Admin, NO_KEYS, run_async!(config::set_config))
        .with_usage("<name value>...")
        .with_summary("Changes stream-* settings for the cluster, and slowlog-* for this node.")
        .with_multi_policy(MultiPolicy::Rejected),
    new_help_spec(Server, "config|help"),
    new_spec(Server, "info", -1, Login, NO_KEYS, run_async!(info::info))
        .with_usage("[section...]").with_summary("Returns this node's statistics."),
    new_spec(Server, "slowlog", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Shows this node's slow commands."),
    new_spec(Server, "slowlog|get", -2, Admin, NO_KEYS, run_locally(slowlog::slowlog_get))
        .with_usage("[count]")
        .with_summary("Returns the latest entries: 10 by default, or all for -1."),
    new_spec(Server, "slowlog|len", 2, Admin, NO_KEYS, run_locally(slowlog::slowlog_len))
        .with_summary("Counts the entries."),
    new_spec(Server, "slowlog|reset", 2, Admin, NO_KEYS, run_locally(slowlog::slowlog_reset))
        .with_summary("Clears the slow log."),
    new_help_spec(Server, "slowlog|help"),
    new_spec(Server, "time", 1, Login, NO_KEYS, run_locally(server::time))
        .with_summary("Returns this node's Unix time."),
    new_spec(Generic, "wait", 3, Login, NO_KEYS, run_locally(server::wait))
        .with_usage("replicas timeout-ms")
        .with_summary("Returns how many other replicas are guaranteed to have each write."),
    new_spec(Generic, "waitaof", 4, Login, NO_KEYS, run_locally(server::waitaof))
        .with_usage("local replicas timeout-ms")
        .with_summary("Returns how many replicas are guaranteed to have synced each write."),

    // Unsupported commands that clients probe for
    new_spec(Cluster, "cluster", -2, Login, NO_KEYS,
        run_locally(unsupported::reject_cluster_command))
        .with_summary(NO_CLUSTER_SUMMARY),
    new_spec(Cluster, "readonly", 1, Login, NO_KEYS,
        run_locally(unsupported::reject_cluster_command))
        .with_summary(NO_CLUSTER_SUMMARY),
    new_spec(Cluster, "readwrite", 1, Login, NO_KEYS,
        run_locally(unsupported::reject_cluster_command))
        .with_summary(NO_CLUSTER_SUMMARY),
    new_spec(Scripting, "eval", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "eval_ro", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "evalsha", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "evalsha_ro", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "fcall", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "fcall_ro", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "function", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Functions are not supported."),
    new_spec(Scripting, "function|flush", -2, Admin, NO_KEYS,
        run_locally(unsupported::function_flush))
        .with_usage("[ASYNC | SYNC]").with_summary("Succeeds, as there are no functions."),
    new_spec(Scripting, "function|load", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_help_spec(Scripting, "function|help"),
    new_spec(Scripting, "script", -2, Login, NO_KEYS, CONTAINER)
        .with_summary("Scripts are not supported."),
    new_spec(Scripting, "script|exists", -3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_spec(Scripting, "script|flush", -2, Admin, NO_KEYS, run_locally(unsupported::script_flush))
        .with_usage("[ASYNC | SYNC]").with_summary("Succeeds, as there are no scripts."),
    new_spec(Scripting, "script|load", 3, Login, NO_KEYS, NO_LUA).with_summary(NO_LUA_SUMMARY),
    new_help_spec(Scripting, "script|help"),
];
