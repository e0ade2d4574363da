# An image with the model inside. From the project's root:  docker build -f serving/Dockerfile -t selfjig-model:1 .
# Run it with --init: the server has no SIGTERM handler, so as PID 1 it would ignore the signal.
ARG TF_SERVING_TAG=2.20.0
FROM tensorflow/serving:${TF_SERVING_TAG}

COPY serving/config /config
COPY --chown=65534:65534 saved_models/selfjig /models/selfjig
USER 65534:65534
EXPOSE 8500 8501
ENTRYPOINT ["tensorflow_model_server", "--port=8500", "--rest_api_port=8501", \
            "--model_config_file=/config/models.config", "--monitoring_config_file=/config/monitoring.config"]
