# The shim, with no privilege at all, and so without privilege separation.
#   RPC_CLIENT_SECRET=$(openssl rand -hex 16) docker compose -f compose.shim.yaml up
services:
  computerd:
    image: computerd
    user: "1000:1000"
    environment:
      FUSE_MOUNT: shim
      STATE_DIR: /var/tmp/computerd
      RPC_CLIENT_SECRET: ${RPC_CLIENT_SECRET:?set RPC_CLIENT_SECRET}
    ports: ["127.0.0.1:8080:8080"]
    # A new volume takes the mode of the image's directory, and any user can write to these two.
    volumes: ["workspace:/workspace", "state:/var/tmp"]
    read_only: true
    tmpfs: ["/tmp:exec,mode=1777"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # STOP_GRACE_MS, and 15 s for the daemon's own stop.
    stop_grace_period: 20s
    restart: unless-stopped

volumes:
  workspace:
  state:
