"""moto's S3 on a loopback port, with faults. Objects are put and read with boto3."""

import logging
import threading
import uuid
from urllib.parse import unquote

from tests.support.loopback import Serving

_ERROR = "<Error><Code>{}</Code><Message>{}</Message></Error>"
_OWN_AGENT = "the-test-itself"


class S3Server(Serving):
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        super().__init__(make_server("127.0.0.1", 0, self._answer, threaded=True))
        # Given a request of the code under test, it gives a status to fail it with, or None.
        self.fault = lambda request: None
        self.refusal = "AccessDenied", "Access Denied"

    def limit_copies(self, most_bytes):
        """Refuses to copy more in one request, as S3 does above 5 GB."""
        from moto.s3.models import s3_backends

        def fault(request):
            if not (source := request.get("HTTP_X_AMZ_COPY_SOURCE")):
                return None
            bucket, _, name = unquote(source).lstrip("/").partition("/")
            found = s3_backends["123456789012"]["aws"].get_object(bucket, name)
            whole = f"bytes=1-{found.size if found else 0}"
            first, last = request.get("HTTP_X_AMZ_COPY_SOURCE_RANGE", whole)[6:].split("-")
            return 400 if int(last) - int(first) >= most_bytes else None

        self.fault, self.refusal = fault, ("InvalidRequest", "The copy source is too large.")

    def _answer(self, request, respond):
        is_the_tests_own = _OWN_AGENT in request.get("HTTP_USER_AGENT", "")
        if not is_the_tests_own and (status := self.fault(request)):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            body = _ERROR.format(*self.refusal).encode()
            respond(f"{status} Refused", [("Content-Length", str(len(body)))])
            return [body]
        # moto's conditional writes are not atomic.
        with self._lock:
            return self._app(request, respond)


class S3Bucket:
    def __init__(self, endpoint):
        import boto3
        from botocore.config import Config

        self._name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self._name}"
        service = boto3.resource("s3", endpoint_url=endpoint, config=Config(user_agent=_OWN_AGENT))
        self._bucket = service.create_bucket(Bucket=self._name)

    def put(self, name, data, encoding=None, **more):
        more |= {"ContentEncoding": encoding} if encoding else {}
        self._bucket.put_object(Key=name, Body=data, **more)

    def files(self, folder):
        found = self._bucket.objects.filter(Prefix=f"{folder}/")
        return {each.key[len(folder) + 1 :]: each.get()["Body"].read() for each in found}

    def unfinished_uploads(self):
        return list(self._bucket.multipart_uploads.all())

    def restore(self, folder, files):
        self._bucket.objects.filter(Prefix=f"{folder}/").delete()
        for name, data in files.items():
            self.put(f"{folder}/{name}", data)
