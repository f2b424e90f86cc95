//! Tests every command with missing, invalid, insufficient and sufficient credentials.

use std::collections::BTreeSet;

use braid_harness::{Client, Node};

use super::{PASSWORD, extract_sorted_strings, log_in, split_words, start_authenticated_cluster};

/// User names and ACL rules. Every password is `pw`. The keys and channels below start with `k`.
pub const USERS: [(&str, &str); 6] = [
    ("idle", "~* &*"),
    ("reader", "~k* &k* +@read"),
    ("writer", "~k* &k* +@write"),
    ("worker", "~k* &k* +@read +@write"),
    ("outsider", "~x* &x* +@read +@write"),
    ("admin", "+@admin"),
];
const ANY_USER: &str = "idle reader writer worker outsider admin";
pub const ANY_READER: &str = "reader worker outsider";
const KEY_READERS: &str = "reader worker";
pub const KEY_WRITERS: &str = "writer worker";
pub const KEY_READ_WRITERS: &str = "worker";
pub const READER_OR_ADMIN: &str = "reader worker outsider admin";
const ADMINS: &str = "admin";

const UNAUTHENTICATED_COMMANDS: &str = "AUTH x y; HELLO; QUIT; RESET";
const COMMANDS_BY_ALLOWED_USERS: [(&str, &str); 7] = [
    (
        ANY_USER,
        "ACL CAT; ACL GENPASS; ACL WHOAMI; CLIENT GETNAME; CLIENT ID; CLIENT INFO; \
         CLIENT SETINFO LIB-NAME x; CLIENT SETNAME x; CLUSTER INFO; COMMAND; COMMAND COUNT; \
         COMMAND DOCS get; COMMAND GETKEYS GET k; COMMAND INFO get; COMMAND LIST; DISCARD; ECHO x; \
         EVAL x 0; EVAL_RO x 0; EVALSHA x 0; EVALSHA_RO x 0; EXEC; FCALL x 0; FCALL_RO x 0; \
         FUNCTION LOAD x; INFO; MULTI; PING; PUNSUBSCRIBE; READONLY; READWRITE; SCRIPT LOAD x; \
         SCRIPT EXISTS x; SELECT 1; SUNSUBSCRIBE; TIME; UNSUBSCRIBE; UNWATCH; WAIT 0 0; WAITAOF 0 0 0",
    ),
    (ANY_READER, "DBSIZE; KEYS *; PUBSUB CHANNELS; PUBSUB NUMPAT; PUBSUB SHARDCHANNELS; SCAN 0"),
    (READER_OR_ADMIN, "BRAID.CLUSTER"),
    (
        KEY_READERS,
        "BRAID.GROUP k g; BRAID.PARTITIONS k; BRAID.PENDING k g - 1; BRAID.STREAM k; EXISTS k; \
         EXPIRETIME k; GET k; LINDEX k 0; LLEN k; LPOS k a; LRANGE k 0 1; MEMORY USAGE k; \
         PEXPIRETIME k; PSUBSCRIBE k*; PTTL k; PUBSUB NUMSUB k; PUBSUB SHARDNUMSUB k; SSUBSCRIBE k; \
         SUBSCRIBE k; TOUCH k; TTL k; TYPE k; WATCH k; XINFO CONSUMERS k g; XINFO GROUPS k; \
         XINFO STREAM k; XLEN k; XPENDING k g; XRANGE k - +; XREAD STREAMS k 0; \
         XREAD BLOCK 1 STREAMS k $; XREVRANGE k + -; ZCARD k; ZCOUNT k 0 1; ZLEXCOUNT k - +; \
         ZMSCORE k a; ZRANGE k 0 1; ZRANGEBYLEX k - +; ZRANGEBYSCORE k 0 1; ZRANK k a; \
         ZREVRANGE k 0 1; ZREVRANGEBYLEX k + -; ZREVRANGEBYSCORE k 1 0; ZREVRANK k a; ZSCORE k a",
    ),
    (
        KEY_WRITERS,
        "DEL k; EXPIRE k 9; EXPIREAT k 9; LPUSH k a; LPUSHX k a; LTRIM k 0 1; PERSIST k; \
         PEXPIRE k 9; PEXPIREAT k 9; PSETEX k 9 a; PUBLISH k a; RPUSH k a; RPUSHX k a; SET k a; \
         SETEX k 9 a; SETNX k a; SPUBLISH k a; UNLINK k; XADD k * a b; XDEL k 1; XDELEX k IDS 1 1; \
         XGROUP CREATE k g 0; XTRIM k MAXLEN 1; ZADD k 1 a; ZREM k a",
    ),
    (
        KEY_READ_WRITERS,
        "BLMOVE k k2 LEFT LEFT 0.001; BLMPOP 0.001 1 k LEFT; BLPOP k 0.001; BRAID.GROUP k g ORDERED yes; \
         BRAID.SETIIDS k 1 1; BRAID.SETSEEN k g c 1 1; BRAID.STREAM k MAX-AGE 1; BRPOP k 0.001; \
         BRPOPLPUSH k k2 0.001; BZMPOP 0.001 1 k MIN; BZPOPMAX k 0.001; BZPOPMIN k 0.001; COPY k k2; \
         DECR k; DECRBY k 1; GETDEL k; GETEX k EX 9; GETSET k a; INCR k; INCRBY k 1; \
         LINSERT k BEFORE a b; LMOVE k k2 LEFT LEFT; LMPOP 1 k LEFT; LPOP k; LREM k 0 a; LSET k 0 a; \
         RENAME k k2; RENAMENX k k2; RPOP k; RPOPLPUSH k k2; SET k a GET; XACK k g 1; \
         XACKDEL k g IDS 1 1; XAUTOCLAIM k g c 0 0; XCFGSET k IDMP-MAXSIZE 9; XCLAIM k g c 0 1; \
         XGROUP CREATECONSUMER k g c; XGROUP DELCONSUMER k g c; XGROUP DESTROY k g; \
         XGROUP SETID k g 0; XIDMPRECORD k p i 1; XNACK k g FAIL IDS 1 1; \
         XREADGROUP GROUP g c STREAMS k >; XREADGROUP GROUP g c BLOCK 1 STREAMS k >; XSETID k 9; \
         ZADD k INCR 1 a; ZINCRBY k 1 a; ZMPOP 1 k MIN; ZPOPMAX k; ZPOPMIN k; ZRANGESTORE k2 k 0 1; \
         ZREMRANGEBYLEX k - +; ZREMRANGEBYRANK k 0 1; ZREMRANGEBYSCORE k 0 1",
    ),
    (
        ADMINS,
        "ACL DELUSER x; ACL GETUSER x; ACL LIST; ACL SETUSER x; ACL USERS; \
         BRAID.DIGEST; BRAID.DROPLOST k 0-0; BRAID.NODE 9 KEEP; BRAID.RECOVER; \
         CLIENT KILL USER x; CLIENT LIST; CLIENT UNBLOCK 1; \
         CONFIG GET x; CONFIG RESETSTAT; CONFIG SET slowlog-max-len 9; FLUSHALL; FLUSHDB; \
         FUNCTION FLUSH; SCRIPT FLUSH; SLOWLOG GET; SLOWLOG LEN; SLOWLOG RESET",
    ),
];

pub async fn add_users(node: &Node) -> Client {
    let mut default_client = log_in(node, PASSWORD).await;
    for (name, rules) in USERS {
        default_client.run_command(&format!("ACL SETUSER {name} on >pw {rules}")).await.unwrap();
    }
    default_client
}

/// Pipelines `lines` on a new connection. Returns the last reply if it is an error, or else "".
async fn get_last_error(node: &Node, lines: &[&str]) -> String {
    let commands: Vec<_> = lines.iter().map(|line| split_words(line)).collect();
    let replies =
        Client::connect(node.resp_address).await.unwrap().send_pipeline(&commands).await.unwrap();
    let last_reply = replies.last().unwrap();
    if last_reply.is_error() { format!("{last_reply:?}") } else { String::new() }
}

#[tokio::test]
async fn every_command_enforces_exactly_its_required_permissions() {
    let cluster = start_authenticated_cluster(1).await;
    let node = &cluster.nodes[0];
    let command_list = add_users(node).await.run_command("COMMAND LIST").await.unwrap();
    let command_names = extract_sorted_strings(&command_list);
    let is_parent = |name: &str| command_names.iter().any(|it| it.starts_with(&format!("{name}|")));
    let mut untested_commands: BTreeSet<_> =
        command_names.iter().filter(|name| !is_parent(name)).collect();

    let help_commands =
        command_names.iter().filter(|name| name.ends_with("|help")).map(|it| it.replace('|', " "));
    let help_commands = help_commands.collect::<Vec<_>>().join("; ");
    for (allowed_users, lines) in
        COMMANDS_BY_ALLOWED_USERS.into_iter().chain([(ANY_USER, &*help_commands)])
    {
        for line in lines.split("; ") {
            let normalized_line = line.to_lowercase().replace(' ', "|") + "|";
            untested_commands.retain(|name| !normalized_line.starts_with(&format!("{name}|")));
            for login in ["PING", "AUTH wrong", "AUTH worker wrong", "HELLO 3 AUTH nobody pw"] {
                let error = get_last_error(node, &[login, line]).await;
                assert!(error.contains("NOAUTH"), "{login}; {line}: {error}");
            }
            for (user, _) in USERS {
                let error = get_last_error(node, &[&format!("AUTH {user} pw"), line]).await;
                let is_allowed = split_words(allowed_users).contains(&user);
                let is_denied = error.contains("NOPERM") || error.contains("NOAUTH");
                assert!(is_allowed != is_denied, "{user}: {line}: {error}");
            }
        }
    }
    for line in UNAUTHENTICATED_COMMANDS.split("; ") {
        untested_commands.retain(|name| !name.eq_ignore_ascii_case(split_words(line)[0]));
        assert!(!get_last_error(node, &[line]).await.contains("Authentication required"), "{line}");
    }
    assert!(untested_commands.is_empty(), "commands missing from the table: {untested_commands:?}");
}
