"""Environment variables that keep cloud SDKs, Ray and the trackers from contacting other hosts."""

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
CLOSED_PORT_URL = "http://127.0.0.1:9"

OFFLINE_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": CLOSED_PORT_URL,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects loopback, also on Linux
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_worker_niceness": "0",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": CLOSED_PORT_URL,
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": CLOSED_PORT_URL,
}


def create_offline_home(directory):
    """Return a HOME for Ray. Without this file it probes cloud metadata, even with usage statistics off."""
    directory.mkdir(exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return str(directory)
