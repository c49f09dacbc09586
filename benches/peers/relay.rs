//! The lab's S3 server as a distant one: 30 ms for a round trip, and 50 MB/s for each connection.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep_until};

use crate::lab::{NODE, S3};

const ONE_WAY: Duration = Duration::from_millis(15);
const BYTES_PER_SECOND: f64 = 50e6;

/// Gives its URL.
pub async fn start() -> String {
    let listener = TcpListener::bind((NODE, 0)).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let server = TcpStream::connect(S3.trim_start_matches("http://")).await.unwrap();
            let [(from_client, to_client), (from_server, to_server)] = [client, server].map(|stream| {
                stream.set_nodelay(true).unwrap();
                stream.into_split()
            });
            tokio::spawn(carry(from_client, to_server));
            tokio::spawn(carry(from_server, to_client));
        }
    });
    url
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf) {
    let (sender, mut in_flight) = tokio::sync::mpsc::channel(64);
    let take = async move {
        let (mut free_at, mut chunk) = (Instant::now(), Vec::with_capacity(256 << 10));
        while let Ok(count @ 1..) = from.read_buf(&mut chunk).await {
            free_at = free_at.max(Instant::now()) + Duration::from_secs_f64(count as f64 / BYTES_PER_SECOND);
            sender.send((free_at + ONE_WAY, std::mem::replace(&mut chunk, Vec::with_capacity(256 << 10)))).await.ok();
        }
    };
    let deliver = async move {
        while let Some((due, chunk)) = in_flight.recv().await {
            sleep_until(due).await;
            to.write_all(&chunk).await.ok();
        }
    };
    tokio::join!(take, deliver);
}
