<?xml version="1.0" encoding="UTF-8"?>
<!-- Only resolves Google's client. The test compiles Scenarios.java with javac. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>backspool</groupId>
  <artifactId>java-client-test</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>com.google.cloud</groupId>
      <artifactId>google-cloud-pubsub</artifactId>
      <version>1.164.0</version>
    </dependency>
  </dependencies>
</project>
