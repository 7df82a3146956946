# packaging/build-static && docker build -t computerd -f packaging/container/Dockerfile target/dist
#
# Run this image, or copy the binary out of it into your own:
#   COPY --from=computerd /usr/local/bin/computerd /usr/local/bin/computerd

ARG BASE=docker.io/library/debian:stable-slim
FROM ${BASE}

# For a dial-back over wss. Add the tools that commands need here.
RUN test -s /etc/ssl/certs/ca-certificates.crt || { \
      apt-get update && apt-get install -y --no-install-recommends ca-certificates \
      && rm -rf /var/lib/apt/lists/*; }

# Tools such as ssh want their user to have a name. The daemon provides the home.
RUN useradd --uid 60900 --user-group --no-create-home --key UID_MAX=60900 --key GID_MAX=60900 workspace

COPY computerd /usr/local/bin/computerd

# Open to all, so that any uid can start the daemon. Started as root, it closes the empty workspace.
RUN install -d -m 1777 /workspace

ENV PORT=8080
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s CMD ["/usr/local/bin/computerd", "health"]
ENTRYPOINT ["/usr/local/bin/computerd"]
