"""Signs requests with AWS's own code and whatever key is in the environment."""

import urllib.request

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import EnvProvider

for signer, service in [(SigV4Auth, "bedrock"), (S3SigV4Auth, "s3")]:
    url = f"https://aws.origin.test/app/aws/{service}/a%3Ab%20c?z=1&a=%2F&empty="
    request = AWSRequest("POST", url, {"Content-Type": "text/plain;  x=1"}, b"body")
    signer(EnvProvider().load(), service, "eu-west-1").add_auth(request)
    print(urllib.request.urlopen(urllib.request.Request(url, b"body", dict(request.headers))).read().decode())
