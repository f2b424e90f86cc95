//! `ACL`: parses and formats Braid's access rules in Redis's ACL syntax.

use braid_protocol::CommandError;
use braid_router::{DEFAULT_USER, Password, Permission, Rule, User};
use bytes::Bytes;

use crate::client::ClientContext;
use crate::codec::KeywordExt;
use crate::commands::table::COMMANDS;
use crate::commands::{Call, HandlerResult};
use crate::error::{self, ErrorReply};

const PERMISSIONS: [(&str, Permission); 3] =
    [("@read", Permission::Read), ("@write", Permission::Write), ("@admin", Permission::Admin)];
const WILDCARD_PATTERN: Bytes = Bytes::from_static(b"*");

/// Handles `ACL SETUSER`.
pub async fn set_user(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let (name, mut rules) = (call.take(), Vec::new());
    for (index, modifier) in call.iter().enumerate() {
        // The error omits `modifier`, because it may be a password without its `>` prefix.
        rules.extend(parse_modifier(modifier).map_err(|message| {
            ErrorReply::from_message(format!(
                "Error in ACL SETUSER modifier {}: {message}",
                index + 1
            ))
        })?);
    }
    context.get_user_router().set_user(name, &rules).await?;
    context.output.write_ok();
    Ok(())
}

/// Handles `ACL DELUSER`.
pub async fn delete_user(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    if call.iter().any(|name| name == DEFAULT_USER.as_bytes()) {
        return Err(ErrorReply::from_message("The 'default' user cannot be removed"));
    }
    let (router, mut removed_count) = (context.get_user_router(), 0_u32);
    let users = router.list_users().await?;
    // Remove the caller's own user last, because that revokes its permission to remove others.
    let mut names: Vec<&str> = call.iter().filter_map(|name| str::from_utf8(name).ok()).collect();
    names.retain(|name| users.contains_key(*name));
    names.sort_by_key(|name| *name == context.session.user_name());
    for name in names {
        removed_count += u32::from(router.remove_user(name.as_bytes()).await?);
    }
    context.output.write_integer(removed_count);
    Ok(())
}

/// Handles `ACL GETUSER`.
pub async fn get_user(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let (name, users) = (call.take(), load_users(context).await?);
    let out = &mut *context.output;
    let Some((_, user)) = users.iter().find(|(it, _)| it.as_bytes() == name) else {
        out.write_null();
        return Ok(());
    };
    let flags = list_flags(user);
    out.begin_map(6).write_bulk("flags").begin_set(flags.len());
    flags.iter().for_each(|flag| _ = out.write_bulk(flag));
    out.write_bulk("passwords")
        .write_array(&format_password_labels(user), |out, label| out.write_bulk(label));
    out.write_bulk("commands")
        .write_bulk(format_command_rules(user))
        .write_bulk("keys")
        .write_bulk(format_key_rules(user).join(&b' '));
    out.write_bulk("channels")
        .write_bulk(format_channel_rules(user).join(&b' '))
        .write_bulk("selectors")
        .begin_array(0);
    Ok(())
}

/// Handles `ACL LIST`.
pub async fn list_rules(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let users = load_users(context).await?;
    context.output.write_array(&users, |out, (name, user)| {
        let mut words: Vec<Vec<u8>> = vec![format!("user {name}").into()];
        words.extend(list_flags(user).into_iter().map(Into::into));
        words.extend(format_password_labels(user).iter().map(|label| format!("#{label}").into()));
        words.extend(
            [
                format_key_rules(user),
                format_channel_rules(user),
                vec![format_command_rules(user).into()],
            ]
            .concat(),
        );
        out.write_bulk(words.join(&b' '))
    });
    Ok(())
}

/// Handles `ACL USERS`.
pub async fn list_users(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let users = load_users(context).await?;
    context.output.write_array(&users, |out, (name, _)| out.write_bulk(name));
    Ok(())
}

/// Handles `ACL WHOAMI`.
pub fn get_current_user(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    let name = context.session.user_name().to_owned();
    context.output.write_bulk(name);
    Ok(())
}

/// Handles `ACL CAT`.
pub fn list_categories(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let mut names: Vec<&str> = PERMISSIONS.iter().map(|(name, _)| &name[1..]).collect();
    if let Some(category) = call.next() {
        let matching_entry = PERMISSIONS.iter().find(|(name, _)| category.is_keyword(&name[1..]));
        let &(_, permission) = matching_entry.ok_or_else(|| {
            error::build_error_with_client_text("Unknown category '", category, "'")
        })?;
        let specs = COMMANDS
            .iter()
            .filter(|spec| spec.permission.to_router_permission() == Some(permission));
        names = specs.map(|spec| spec.name).collect();
    }
    call.expect_end()?;
    context.output.write_array(&names, |out, name| out.write_bulk(name));
    Ok(())
}

/// Handles `ACL GENPASS`.
pub fn generate_password(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    let message = "ACL GENPASS bits must be between 1 and 4096";
    let bit_count = if call.is_empty() { 256 } else { call.take_integer_in(1..=4096, message)? };
    call.expect_end()?;
    let digits = (0..bit_count).step_by(4).map(|_| b"0123456789abcdef"[rand::random_range(0..16)]);
    context.output.write_bulk(digits.collect::<Vec<u8>>());
    Ok(())
}

/// Fails if no user is called `name`.
pub(crate) async fn check_user_exists(
    context: &mut ClientContext<'_>,
    name: &[u8],
) -> Result<(), ErrorReply> {
    let exists = load_users(context).await?.iter().any(|(it, _)| it.as_bytes() == name);
    let build_error =
        || -> CommandError { error::build_error_with_client_text("No such user '", name, "'") };
    Ok(exists.then_some(()).ok_or_else(build_error)?)
}

/// Returns all users sorted by name, including the default user, which is not in the catalog.
async fn load_users(context: &mut ClientContext<'_>) -> Result<Vec<(String, User)>, ErrorReply> {
    let has_password = context.server.options.password.is_some();
    let default_user = User {
        is_enabled: true,
        accepts_any_password: !has_password,
        permissions: PERMISSIONS.map(|(_, permission)| permission).into(),
        readable_keys: [WILDCARD_PATTERN].into(),
        writable_keys: [WILDCARD_PATTERN].into(),
        channels: [WILDCARD_PATTERN].into(),
        ..User::default()
    };
    let mut users = (*context.get_user_router().list_users().await?).clone();
    users.insert(DEFAULT_USER.to_owned(), default_user);
    Ok(users.into_iter().collect())
}

fn parse_modifier(modifier: &[u8]) -> Result<Vec<Rule>, &'static str> {
    let map_permissions = |build_rule: fn(Permission) -> Rule| {
        PERMISSIONS.map(|(_, permission)| build_rule(permission)).to_vec()
    };
    let reset_passwords = Rule::ResetPasswords { accepts_any_password: false };
    Ok(match modifier {
        [b'>', text @ ..] => vec![Rule::AddPassword(Password::new(text))],
        [b'<', text @ ..] => vec![Rule::RemovePassword(Password::new(text))],
        [b'#', hex @ ..] => vec![Rule::AddPassword(parse_password_hash(hex)?)],
        [b'!', hex @ ..] => vec![Rule::RemovePassword(parse_password_hash(hex)?)],
        [b'&', text @ ..] => vec![Rule::Channels(parse_pattern(text)?)],
        [b'~', text @ ..] => parse_key_rules(b"RW", text)?,
        [b'%', rest @ ..] => {
            let (modes, text) = rest.split_at(memchr::memchr(b'~', rest).ok_or(SYNTAX_ERROR)?);
            parse_key_rules(modes, &text[1..])?
        }
        _ if modifier.is_keyword("on") || modifier.is_keyword("off") => {
            vec![Rule::Enable(modifier.is_keyword("on"))]
        }
        _ if modifier.is_keyword("nopass") => {
            vec![Rule::ResetPasswords { accepts_any_password: true }]
        }
        _ if modifier.is_keyword("resetpass") => vec![reset_passwords],
        _ if modifier.is_keyword("allkeys") => parse_key_rules(b"RW", &WILDCARD_PATTERN)?,
        _ if modifier.is_keyword("resetkeys") => vec![Rule::ResetKeys],
        _ if modifier.is_keyword("allchannels") => vec![Rule::Channels(WILDCARD_PATTERN)],
        _ if modifier.is_keyword("resetchannels") => vec![Rule::ResetChannels],
        _ if modifier.is_keyword("+@all") || modifier.is_keyword("allcommands") => {
            map_permissions(Rule::Grant)
        }
        _ if modifier.is_keyword("-@all") || modifier.is_keyword("nocommands") => {
            map_permissions(Rule::Revoke)
        }
        // No-ops: every user has these. Redis prints `sanitize-payload` in each `ACL LIST` line.
        _ if ["+@connection", "+@transaction", "sanitize-payload"]
            .iter()
            .any(|it| modifier.is_keyword(it)) =>
        {
            Vec::new()
        }
        _ if modifier.is_keyword("reset") => {
            let reset_rules =
                [Rule::Enable(false), reset_passwords, Rule::ResetKeys, Rule::ResetChannels];
            [&map_permissions(Rule::Revoke)[..], &reset_rules].concat()
        }
        [sign @ (b'+' | b'-'), category @ ..] => {
            let &(_, permission) =
                PERMISSIONS.iter().find(|(name, _)| category.is_keyword(name)).ok_or(
                    "only @read, @write, @admin and @all are supported, not individual commands",
                )?;
            vec![if *sign == b'+' { Rule::Grant(permission) } else { Rule::Revoke(permission) }]
        }
        [b'(', ..] => return Err("selectors are not supported"),
        _ => return Err(SYNTAX_ERROR),
    })
}

const SYNTAX_ERROR: &str = "Syntax error";

fn parse_key_rules(modes: &[u8], text: &[u8]) -> Result<Vec<Rule>, &'static str> {
    let build_rule = |mode: &u8| match mode.to_ascii_uppercase() {
        b'R' => Ok(Rule::ReadableKeys(parse_pattern(text)?)),
        b'W' => Ok(Rule::WritableKeys(parse_pattern(text)?)),
        _ => Err(SYNTAX_ERROR),
    };
    if (1..=2).contains(&modes.len()) {
        modes.iter().map(build_rule).collect()
    } else {
        Err(SYNTAX_ERROR)
    }
}

/// Rejects a pattern that `ACL LIST` would print as several tokens.
fn parse_pattern(text: &[u8]) -> Result<Bytes, &'static str> {
    let is_single_token = text.iter().all(|byte| *byte != b' ' && !byte.is_ascii_control());
    let message = "pattern must not contain spaces or control characters; use ? to match one";
    is_single_token.then(|| Bytes::copy_from_slice(text)).ok_or(message)
}

fn parse_password_hash(hex: &[u8]) -> Result<Password, &'static str> {
    let parse_digit = |byte: u8| char::from(byte).to_digit(16).map(|parse_digit| parse_digit as u8);
    let bytes =
        hex.chunks(2).map(|pair| Some(parse_digit(pair[0])? << 4 | parse_digit(*pair.get(1)?)?));
    let bytes = bytes.collect::<Option<Vec<u8>>>().and_then(|bytes| bytes.try_into().ok());
    bytes.map(Password).ok_or("password hash must be a SHA-256 digest of 64 hexadecimal digits")
}

fn list_flags(user: &User) -> Vec<&'static str> {
    let enabled_flag = if user.is_enabled { "on" } else { "off" };
    std::iter::once(enabled_flag).chain(user.accepts_any_password.then_some("nopass")).collect()
}

/// Returns a 2-byte prefix of each hash: enough to distinguish passwords, too short to crack them.
fn format_password_labels(user: &User) -> Vec<String> {
    let format_label = |hash: &[u8; 32]| format!("argon2id:{:02x}{:02x}", hash[0], hash[1]);
    user.password_hashes.iter().map(format_label).collect()
}

fn format_command_rules(user: &User) -> String {
    if user.permissions.len() == PERMISSIONS.len() {
        return "+@all".to_owned();
    }
    let granted =
        PERMISSIONS.iter().filter(|(_, permission)| user.permissions.contains(permission));
    granted.fold("-@all".to_owned(), |text, (name, _)| text + " +" + name)
}

fn format_key_rules(user: &User) -> Vec<Vec<u8>> {
    let format_rule = |pattern: &Bytes| {
        let modes = (user.readable_keys.contains(pattern), user.writable_keys.contains(pattern));
        let prefix = match modes {
            (true, true) => "~",
            (true, false) => "%R~",
            (false, _) => "%W~",
        };
        [prefix.as_bytes(), pattern].concat()
    };
    user.readable_keys.union(&user.writable_keys).map(format_rule).collect()
}

fn format_channel_rules(user: &User) -> Vec<Vec<u8>> {
    user.channels.iter().map(|pattern| [b"&", &pattern[..]].concat()).collect()
}
