<beans xmlns="http://www.springframework.org/schema/beans"
       xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
       xsi:schemaLocation="http://www.springframework.org/schema/beans http://www.springframework.org/schema/beans/spring-beans.xsd
                           http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">

  <bean class="org.springframework.context.support.PropertySourcesPlaceholderConfigurer"/>

  <broker xmlns="http://activemq.apache.org/schema/core" brokerName="demo" dataDirectory="${demo.home}/data" useJmx="false">
    <plugins>
      <bean xmlns="http://www.springframework.org/schema/beans" class="io.tenantry.activemq.TenantryPlugin">
        <property name="identityDir" value="${demo.home}/broker"/>
      </bean>
    </plugins>
    <transportConnectors>
      <transportConnector name="openwire" uri="ssl://127.0.0.1:${demo.openwire}"/>
      <transportConnector name="stomp" uri="stomp+ssl://127.0.0.1:${demo.stomp}"/>
    </transportConnectors>
  </broker>
</beans>
