//! Generates the messages, the client and the server from braid.proto, without protoc.

use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).open_file("braid/v1/braid.proto")?;
    fs::write(output_directory.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let descriptor_set = compiler.file_descriptor_set();
    tonic_prost_build::configure()
        .bytes(".")
        .build_server(false)
        .codec_path("crate::client_codec::ClientCodec")
        .compile_fds(descriptor_set.clone())?;

    // The server replaces the responses that hold pages, so that it can send encoded entries.
    fs::create_dir_all(output_directory.join("server"))?;
    tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".braid.v1", "crate::v1")
        .extern_path(".braid.v1.SubscribeResponse", "crate::server::EncodedSubscribeResponse")
        .extern_path(".braid.v1.RangeResponse", "crate::server::EncodedRangeResponse")
        .codec_path("crate::codec::Codec")
        .out_dir(output_directory.join("server"))
        .compile_fds(descriptor_set)?;
    Ok(())
}
