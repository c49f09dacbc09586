//! How to reach a store, and as whom.

use std::time::Duration;

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, Region, RequestChecksumCalculation, ResponseChecksumValidation, SharedCredentialsProvider,
    SharedHttpClient, StalledStreamProtectionConfig,
};
use aws_sdk_s3::{Client, Config};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::error::failure;
use crate::failure::{Reason, Result, chain};
use crate::spec::parse_flag;

const DEFAULT_REGION: &str = "us-east-1";

#[derive(Clone, Default)]
pub struct Endpoint {
    /// AWS itself if absent.
    pub url: Option<String>,
    pub region: Option<String>,
    pub path_style: bool,
    /// PEM, trusted beside the system's roots.
    pub ca: Option<String>,
    pub credentials: Credentials,
}

/// Not `Debug`, so that it cannot reach a log.
#[derive(Clone, Default)]
pub enum Credentials {
    Keys {
        id: String,
        secret: String,
        session: Option<String>,
    },
    /// The text of an AWS credentials file.
    File {
        text: String,
        profile: Option<String>,
    },
    /// This process's own: its environment, profile, web identity or Pod Identity.
    #[default]
    Ambient,
    /// For requests that were signed elsewhere.
    None,
}

impl Endpoint {
    /// As the usual `AWS_*` variables say.
    pub fn from_env() -> Self {
        let url = variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL"));
        let path_style = variable("AWS_S3_FORCE_PATH_STYLE").and_then(|text| parse_flag(&text).ok());
        Self { path_style: path_style.unwrap_or(url.is_some()), url, ..Self::default() }
    }

    /// Also trusts what `AWS_CA_BUNDLE` names, which the SDK does not read.
    pub(super) fn with_ca_bundle(self) -> Result<Self> {
        let bundle = variable("AWS_CA_BUNDLE").map(std::fs::read_to_string).transpose();
        let bundle =
            bundle.map_err(|error| Reason::InvalidOption.refused(format!("AWS_CA_BUNDLE cannot be read: {error}")))?;
        Ok(Self { ca: self.ca.into_iter().chain(bundle).reduce(|one, other| format!("{one}\n{other}")), ..self })
    }

    /// With no region given, the bucket is asked for its own, which even a refusal tells.
    pub(super) async fn client_for(&self, bucket: &str) -> Result<Client> {
        let client = self.client()?;
        if self.region().is_some() {
            return Ok(client);
        }
        let region = match client.head_bucket().bucket(bucket).send().await {
            Ok(answer) => answer.bucket_region,
            Err(error) => match error.raw_response().filter(|answer| answer.status().as_u16() < 429) {
                Some(answer) => answer.headers().get("x-amz-bucket-region").map(str::to_owned),
                None => return Err(failure("find", &format!("s3://{bucket}"), error)),
            },
        };
        match region.filter(|region| !region.is_empty() && region != DEFAULT_REGION) {
            None => Ok(client),
            region => Self { region, ..self.clone() }.client(),
        }
    }

    fn region(&self) -> Option<String> {
        self.region.clone().or_else(|| variable("AWS_REGION")).or_else(|| variable("AWS_DEFAULT_REGION"))
    }

    pub(super) fn client(&self) -> Result<Client> {
        if self.url.as_ref().is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
            return Err(Reason::StoreRejected.refused("the S3 endpoint must begin with https:// or http://"));
        }
        let region = Region::new(self.region().unwrap_or_else(|| DEFAULT_REGION.into()));
        let http = self.http_client()?;
        let timeouts =
            TimeoutConfig::builder().connect_timeout(Duration::from_secs(5)).read_timeout(Duration::from_secs(80));
        let mut config = Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .force_path_style(self.path_style)
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts.build())
            .stalled_stream_protection(
                StalledStreamProtectionConfig::enabled().grace_period(Duration::from_secs(30)).build(),
            )
            // Several stores reject the SDK's checksums, or keep their framing as data. The signature covers every byte.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        config.set_endpoint_url(self.url.clone());
        let providers =
            ProviderConfig::without_region().with_region(Some(region.clone())).with_http_client(http.clone());
        config.set_credentials_provider(self.credentials.provider(&providers));
        if matches!(self.credentials, Credentials::None) {
            config = config.allow_no_auth();
        }
        Ok(Client::from_conf(config.region(region).http_client(http).build()))
    }

    fn http_client(&self) -> Result<SharedHttpClient> {
        let unusable =
            |cause| Reason::StoreRejected.refused(format!("the store's CA certificate is not usable: {cause}"));
        let mut trust = TrustStore::default();
        if let Some(ca) = &self.ca {
            // The SDK panics on a certificate that it cannot take, so rustls sees each one first.
            let mut roots = rustls::RootCertStore::empty();
            for certificate in CertificateDer::pem_slice_iter(ca.as_bytes()) {
                let certificate = certificate.map_err(|error| unusable(error.to_string()))?;
                roots.add(certificate).map_err(|error| unusable(error.to_string()))?;
            }
            if roots.is_empty() {
                return Err(unusable("it has no BEGIN CERTIFICATE line".into()));
            }
            trust.add_pem_certificate(ca.as_bytes());
        }
        let tls = TlsContext::builder().with_trust_store(trust).build().map_err(|error| unusable(chain(&error)))?;
        Ok(Builder::new().build_with_connector_fn(move |settings, components| {
            let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
            connector.tls_provider(Provider::Rustls(CryptoMode::AwsLc)).tls_context(tls.clone()).build()
        }))
    }
}

impl Credentials {
    fn provider(&self, config: &ProviderConfig) -> Option<SharedCredentialsProvider> {
        let profiles = ProfileFileCredentialsProvider::builder().configure(config);
        Some(match self {
            Self::Keys { id, secret, session } => SharedCredentialsProvider::new(aws_sdk_s3::config::Credentials::new(
                id,
                secret,
                session.clone(),
                None,
                "Secret",
            )),
            Self::File { text, profile } => {
                // Velero's parser takes indented keys, which Ramen writes. The SDK's takes them for continuations.
                let text = text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
                let files = EnvConfigFiles::builder()
                    .with_contents(EnvConfigFileKind::Config, &text)
                    .with_contents(EnvConfigFileKind::Credentials, &text);
                let profile = profile.as_deref().unwrap_or("default");
                SharedCredentialsProvider::new(profiles.profile_files(files.build()).profile_name(profile).build())
            }
            Self::Ambient
                if let Some((id, secret)) = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) =>
            {
                return Self::Keys { id, secret, session: variable("AWS_SESSION_TOKEN") }.provider(config);
            }
            Self::Ambient => {
                let chain = CredentialsProviderChain::first_try("profile", profiles.build())
                    .or_else("web identity", WebIdentityTokenCredentialsProvider::builder().configure(config).build())
                    .or_else("Pod Identity", EcsCredentialsProvider::builder().configure(config).build());
                // A node's role is rarely meant for its pods, so it is used only when asked for.
                SharedCredentialsProvider::new(match variable("AWS_EC2_METADATA_DISABLED").as_deref() {
                    Some("false") => {
                        chain.or_else("instance", ImdsCredentialsProvider::builder().configure(config).build())
                    }
                    _ => chain,
                })
            }
            Self::None => return None,
        })
    }
}

/// One that comes from a Secret may end in a line break.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
