use applyonce::{Store, fields};
use applyonce_mesh::net::{Mesh, Tls};
use applyonce_mesh::{Config, Member};

async fn run(tls: Tls) -> Result<(), Box<dyn std::error::Error>> {
    let members = [("a", "127.0.0.1:7001"), ("b", "127.0.0.1:7002"), ("c", "127.0.0.1:7003")];
    let config = Config::new(members.map(|(name, address)| Member::new(name, address)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:7001").await?;
    let mesh = Mesh::start(Store::builder("data").node("a").open()?, config, listener, tls)?;
    mesh.ready().await;

    let (_, quorum) = mesh.write(|tx| tx.put("users", "ada", fields! { "logins": 1 })).await?;
    println!("{quorum:?}");
    let forget = mesh.forget("users", b"ada", "request 7741", "consent withdrawn").await?;
    println!("acknowledged: {}", forget.acknowledged);
    Ok(())
}
