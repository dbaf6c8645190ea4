fn main() -> vault_channel::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    key_vault::listen(&address, key_vault::serve)
}
