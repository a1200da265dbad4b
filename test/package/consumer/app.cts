// CommonJS, as `cdk init` writes it.
import { App, Stack } from 'aws-cdk-lib';
import { Backspool } from 'backspool/cdk';

const app = new App({ outdir: 'cdk.out' });
new Backspool(new Stack(app, 'Shop'), 'Events').addTopic('orders').addSubscription('billing');
app.synth();
